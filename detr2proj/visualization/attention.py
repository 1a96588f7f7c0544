"""Plots the last decoder layer's cross-attention for each detection, with one visualisation per attention type."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, singledispatch
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from torch import Tensor, nn

from ..core.attention.conditional import ConditionalCrossAttention
from ..core.attention.deformable import DeformableCrossAttention
from ..core.attention.dense import DenseCrossAttention
from ..core.attention.functional import split_heads
from ..core.attention.rcda import RowColumnCrossAttention
from ..core.structures import Features, Output, Queries, QueryPosition
from ..modeling import DetrDetector
from .figure_grid import create_figure_grid
from .fonts import apply_font_fallback

Panel = tuple[str, Callable[[Axes], Any]]  # a title and a function that draws an overlay in [0, 1] image coordinates


@dataclass(frozen=True)
class AttentionCall:
    """The last layer's cross-attention and its inputs."""

    attention: nn.Module
    queries: Queries
    position: QueryPosition
    features: Features


@torch.no_grad()
def capture_cross_attention(model: DetrDetector, images: Sequence[Tensor]) -> tuple[Output, AttentionCall]:
    """Runs a forward pass and records the last layer's cross-attention inputs. The output is unchanged."""
    decoder = model.transformer.decoder
    attention, calls = list(decoder.layers)[: decoder.inference_depth or None][-1].get_submodule("cross_attention"), []
    with attention.register_forward_pre_hook(lambda module, inputs: calls.append(AttentionCall(module, *inputs[:3]))):
        return model.run_on_images(images), calls[0]


@singledispatch
def panels(attention: nn.Module, call: AttentionCall, image: int, query: int) -> list[Panel]:
    """Returns the panels for one query. Use `panels.register` to support a custom attention class."""
    return []


def _compute_token_weights(query: Tensor, keys: Tensor, features: Features, image: int, scale: float) -> Tensor:
    """Returns the attention weights [H, S] for `query` [H, d] and `keys` [H, S, d]."""
    scores = (keys @ query[..., None])[..., 0] * scale
    return (scores if features.padding is None else scores.masked_fill(features.padding[image], -torch.inf)).softmax(-1)


def _draw_heatmap(weights: Tensor, features: Features, image: int, panel: Axes) -> None:
    """Draws `weights` [S] as a heatmap: the sum over feature levels, upsampled to the finest level."""
    levels = weights.split([height * width for height, width in features.shapes])
    maps = [level.view(1, 1, *shape) * len(level) for level, shape in zip(levels, features.shapes, strict=True)]
    total = torch.cat([nn.functional.interpolate(level, features.shapes[0]) for level in maps]).sum((0, 1))
    right, bottom = (1 / features.valid_ratios[image, 0]).tolist()
    panel.imshow(total.cpu(), "inferno", alpha=0.7, vmin=0, extent=(0, right, bottom, 0), aspect=panel.get_aspect())


@panels.register
def _create_dense_panels(attention: DenseCrossAttention, call: AttentionCall, image: int, query: int) -> list[Panel]:
    q = split_heads(attention.query(call.queries.content + call.position.embedding), attention.heads)
    k = split_heads(attention.key(call.features.tokens + call.features.position), attention.heads)
    weights = _compute_token_weights(q[image, :, query], k[image], call.features, image, q.shape[-1] ** -0.5)
    return [("mean over heads", partial(_draw_heatmap, weights.mean(0), call.features, image))]


@panels.register
def _create_conditional_panels(
    attention: ConditionalCrossAttention, call: AttentionCall, image: int, query: int
) -> list[Panel]:
    q, k = attention.project_queries_and_keys(call.queries, call.position, call.features)
    components = zip(("content", "spatial"), q[image, :, query].chunk(2, -1), k[image].chunk(2, -1), strict=True)
    return [
        (f"{name}, head {head}", partial(_draw_heatmap, weights, call.features, image))
        for name, query_component, keys in components
        for head, weights in enumerate(
            _compute_token_weights(query_component, keys, call.features, image, q.shape[-1] ** -0.5)
        )
    ]


@panels.register
def _create_row_column_panels(
    attention: RowColumnCrossAttention, call: AttentionCall, image: int, query: int
) -> list[Panel]:
    weights = attention.compute_weights(*attention.encode_query_positions(call.queries, call.features), call.features)
    columns, rows = weights[0][image, :, query, None, :], weights[1][image, :, query, :, None]
    maps = {"column weights": columns, "row weights": rows, "row x column weights": columns * rows}
    return [
        (name, partial(_draw_heatmap, heads.mean(0).expand(call.features.shapes[0]).flatten(), call.features, image))
        for name, heads in maps.items()
    ]


def compute_sampling_points(attention: DeformableCrossAttention, call: AttentionCall) -> tuple[Tensor, Tensor]:
    """Returns sampling points [B, Q, H, L, P, 2], as fractions of the unpadded image size, and their weights."""
    assert call.queries.reference is not None
    query = call.queries.content + call.position.embedding
    locations, weights = attention.compute_sampling_locations(query, call.queries.reference, call.features)
    return locations / call.features.valid_ratios[:, None, None, :, None], weights


@panels.register
def _create_deformable_panels(
    attention: DeformableCrossAttention, call: AttentionCall, image: int, query: int
) -> list[Panel]:
    points, weights = (tensor[image, query].cpu() for tensor in compute_sampling_points(attention, call))

    def draw_sampling_points(panel: Axes) -> None:
        for level in range(attention.levels):
            x, y = points[:, level].flatten(0, 1).T
            areas = 2 + 90 * weights[:, level].flatten() / weights.max()
            panel.scatter(x, y, areas, edgecolors="white", linewidths=0.4, label=f"level {level}")
        legend = panel.legend(fontsize=7, ncols=attention.levels, loc="lower center", columnspacing=0.3)
        for marker in legend.legend_handles:
            marker.set_sizes([30])  # type: ignore[union-attr]

    return [("sampling points, sized by weight", draw_sampling_points)]


@torch.no_grad()
def draw_attention(
    call: AttentionCall, image: int, pixels: np.ndarray, detections: Sequence[tuple[str, int, list[float]]]
) -> Figure:
    """Plots the cross-attention of `detections`, each a (caption, query index, normalised box corners) tuple."""
    cells = [
        (f"{caption}\n{title}", draw_overlay, corners)
        for caption, query, corners in detections
        for title, draw_overlay in panels(call.attention, call, image, query)
        or [("unsupported attention type", lambda _: None)]
    ]
    panel_count, aspect = len(cells) // len(detections), pixels.shape[0] / pixels.shape[1]
    columns = 2 if panel_count == 1 else panel_count if panel_count <= 4 else panel_count // 2
    figure, axes = create_figure_grid(len(cells), columns, float(np.clip(aspect, 0.3, 2)), width=min(5, 18 / columns))
    figure.suptitle("Cross-attention in the last decoder layer")
    for panel, (title, draw_overlay, (left, top, right, bottom)) in zip(axes, cells, strict=True):
        panel.imshow(pixels, extent=(0, 1, 1, 0), aspect=aspect)
        draw_overlay(panel)
        panel.add_patch(Rectangle((left, top), right - left, bottom - top, fill=False, color="lime"))
        panel.set(xlim=(0, 1), ylim=(1, 0), xticks=[], yticks=[])
        apply_font_fallback(panel.set_title(title, fontsize=9))
    return figure
