"""Creates figures with a grid of subplots."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from .fonts import apply_font_fallback


def create_figure_grid(count: int, columns: int, aspect: float = 0.75, width: float = 3.6) -> tuple[Figure, list]:
    """Returns a figure and `count` panels, each `width` inches wide and `width * aspect` inches high."""
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    figure = Figure((columns * width, rows * (width * aspect + 0.35) + 0.35), dpi=110, layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def draw_image_grid(images: Sequence[tuple[str, np.ndarray]], title: str) -> Figure:
    figure, panels = create_figure_grid(len(images), columns=3, width=5.5)
    apply_font_fallback(figure.suptitle(title))
    for panel, (name, pixels) in zip(panels, images, strict=True):
        panel.imshow(pixels)
        apply_font_fallback(panel.set_title(name if len(name) < 50 else f"{name[:30]}...{name[-16:]}", fontsize=9))
        panel.set_axis_off()
    return figure
