"""Plots per-query box statistics over a set of images."""

import torch
from matplotlib.figure import Figure
from torch import Tensor

from .figure_grid import create_figure_grid


def draw_query_positions(boxes: Tensor, anchors: Tensor | None, count: int = 20) -> Figure:
    """Plots box centres per query. `boxes` is [images, Q, 4]; `anchors` is [Q, 2], or None if image-dependent."""
    query_indices = torch.linspace(0, boxes.shape[1] - 1, count).long().unique().tolist()
    figure, panels = create_figure_grid(len(query_indices), columns=5, aspect=1, width=2.4)
    legend = "" if anchors is None else "; the cross is the query's anchor"
    figure.suptitle(
        f"Box centres of {len(query_indices)} of the {boxes.shape[1]} queries, over {len(boxes)} images{legend}"
    )
    for panel, query in zip(panels, query_indices, strict=True):
        x, y, width, height = boxes[:, query].T
        scatter = panel.scatter(
            x, y, 9, (width * height).sqrt(), vmin=0, vmax=float(boxes[:, query_indices, 2:].quantile(0.95))
        )
        if anchors is not None:
            panel.plot(*anchors[query], "r+", markersize=14, markeredgewidth=2)
        panel.set(xlim=(0, 1), ylim=(1, 0), xticks=[], yticks=[], aspect=1, title=f"query {query}")
    figure.colorbar(scatter, ax=panels, shrink=0.5, label="box side, as a fraction of the image")
    return figure


def draw_pattern_sizes(boxes: Tensor, pattern_indices: Tensor) -> Figure:
    """Plots a box size histogram per pattern. `boxes` is [images, Q, 4]; `pattern_indices` is [Q]."""
    figure, (panel,) = create_figure_grid(1, columns=1, width=6)
    sides = boxes[..., 2:].prod(-1).sqrt()
    for pattern in pattern_indices.unique().tolist():
        pattern_sides = sides[:, pattern_indices == pattern].flatten().numpy()
        panel.hist(
            pattern_sides, 40, range=(0, float(sides.max())), histtype="step", linewidth=2, label=f"pattern {pattern}"
        )
    panel.set(title="Box sizes per pattern", xlabel="box side, as a fraction of the image", ylabel="predictions")
    panel.legend()
    return figure
