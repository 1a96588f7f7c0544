"""Charts and annotated images as inline SVG. Every name is escaped, so it stays text."""

import base64
import io
import math
from collections.abc import Mapping, Sequence
from html import escape

import numpy as np
from matplotlib.ticker import MaxNLocator
from PIL import Image

from ...data.images import read_image
from .analysis import Analysis
from .matching import Outcome

_COLOURS = ("#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#8c564b", "#e377c2", "#17becf")
_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _MARGIN = 440, 280, 52, 40, 16
_THUMBNAIL_SIDE = 800

Points = Sequence[Sequence[float]]


def draw_line_chart(curves: Mapping[str, Points], x_label: str, y_label: str) -> str:
    """Returns a figure with one line per entry of `curves`. Both axes start at 0."""
    maxima = np.concatenate([np.reshape(points, (-1, 2)) for points in curves.values()]).max(0)
    ticks = [MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]).tick_values(0, maximum or 1) for maximum in maxima]
    origin = np.array([_LEFT, _HEIGHT - _BOTTOM])
    scale = np.array([_WIDTH - _LEFT - _MARGIN, _MARGIN + _BOTTOM - _HEIGHT]) / [axis[-1] for axis in ticks]
    parts = [
        f'<text x="{(_WIDTH + _LEFT) / 2}" y="{_HEIGHT - 4}" text-anchor="middle">{x_label}</text>',
        f'<text transform="translate(12 {origin[1] / 2}) rotate(-90)" text-anchor="middle">{y_label}</text>',
    ]
    for tick in ticks[0]:
        parts.append(
            f'<text x="{_LEFT + tick * scale[0]:.1f}" y="{origin[1] + 16}" text-anchor="middle">{tick:g}</text>'
        )
    for tick in ticks[1]:
        y = origin[1] + tick * scale[1]
        parts.append(f'<path class="grid" d="M{_LEFT} {y:.1f}H{_WIDTH - _MARGIN}"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y + 4:.1f}" text-anchor="end">{tick:g}</text>')
    legend = []
    for index, (name, points) in enumerate(curves.items()):
        colour, pixels = _COLOURS[index % len(_COLOURS)], origin + np.array(points) * scale
        coordinates = " ".join(f"{x:.1f},{y:.1f}" for x, y in pixels)
        parts.append(f'<polyline points="{coordinates}" stroke="{colour}"><title>{escape(name)}</title></polyline>')
        parts += [f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3" fill="{colour}"/>' for x, y in pixels if len(pixels) < 30]
        legend.append(f'<span><b style="color:{colour}">&#9632;</b> {escape(name)}</span>')
    caption = " ".join(legend) if len(legend) <= len(_COLOURS) else "Point at a curve for its class."
    svg = f'<svg class="chart" viewBox="0 0 {_WIDTH} {_HEIGHT}">{"".join(parts)}</svg>'
    return f"<figure>{svg}<figcaption>{caption}</figcaption></figure>"


def draw_annotated_image(analysis: Analysis, index: int, apply_exif: bool, bit_depth: int) -> str:
    """Returns image `index` twice: with its labels, and with the kept detections."""
    dataset, matches = analysis.dataset, analysis.matches
    image, buffer = (
        Image.fromarray(read_image(dataset.files[index], _THUMBNAIL_SIDE, apply_exif, bit_depth)[0]),
        io.BytesIO(),
    )
    scale = min(1, _THUMBNAIL_SIDE / max(image.size))
    image.resize((math.ceil(scale * image.width), math.ceil(scale * image.height))).save(buffer, "JPEG", quality=80)
    height, width = dataset.sizes[index].tolist()
    font_size, names = max(height, width) / 42, dataset.class_names

    def draw_box(box: np.ndarray, style: str, text: str) -> str:
        x, y, box_width, box_height = box.round(1)
        label = f'<text x="{max(x, 0)}" y="{max(y - 2, font_size)}">{escape(text)}</text>' if style != "correct" else ""
        rectangle = f'<rect x="{x}" y="{y}" width="{box_width}" height="{box_height}"/>'
        return f'<g class="{style}"><title>{escape(text)}</title>{rectangle}{label}</g>'

    labels = [
        draw_box(dataset.boxes[row], "correct" if analysis.is_found[row] else "unmatched", names[dataset.labels[row]])
        for row in range(dataset.starts[index], dataset.starts[index + 1])
        if analysis.is_scored[row]
    ]
    detections = [
        draw_box(
            matches.boxes[row],
            "correct" if analysis.is_correct[row] else "false",
            f"{names[matches.labels[row]]} {matches.scores[row]:.2f}: {Outcome(matches.outcomes[row]).name.lower()}",
        )
        for row in np.flatnonzero(analysis.is_kept & (matches.images == index))
    ]
    source = f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
    image_svgs = (
        f'<image id="image{index}" href="{source}" width="{width}" height="{height}" preserveAspectRatio="none"/>',
        f'<use href="#image{index}"/>',
    )
    return "".join(
        f'<svg class="annotated" viewBox="0 0 {width} {height}" font-size="{font_size:.1f}">'
        f"{image_svg}{''.join(boxes)}</svg>"
        for image_svg, boxes in zip(image_svgs, (labels, detections), strict=True)
    )
