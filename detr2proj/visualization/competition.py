"""Plots the competition between queries and EASE's learned decay functions."""

from typing import cast

import torch
from matplotlib.figure import Figure
from torch import Tensor

from ..core.boxes import compute_iou
from ..core.ease import Decay, Ease
from .figure_grid import create_figure_grid


@torch.no_grad()
def draw_decays(ease: Ease) -> Figure:
    attention_types = [
        ("self-attention", ease.self_decays, -1, "R: IoU, positive for the leading query"),
        ("cross-attention", ease.cross_decays, 0, "maximum IoU with a leading query"),
    ]
    cells = [
        (attention_type, layer, decay)
        for attention_type in attention_types
        for layer, decay in enumerate(attention_type[1], 2)
    ]
    figure, panels = create_figure_grid(len(cells), columns=max(len(ease.self_decays), len(ease.cross_decays)), width=4)
    figure.suptitle("EASE's learned decay, per head")
    for panel, ((name, _, min_relation, x_label), layer, decay) in zip(panels, cells, strict=True):
        relation = torch.linspace(min_relation, 1, 101)
        for head, curve in enumerate(decay(relation[None].to(next(decay.parameters())))[0].cpu()):
            panel.plot(relation, curve, label=f"head {head}")
        for index, curve in enumerate(cast(Decay, decay).compute_initial_curves(relation)):
            panel.plot(relation, curve, "k:", linewidth=1, label=None if index else "initial")
        panel.set(title=f"{name}, layer {layer}", xlabel=x_label, ylabel="gate", ylim=(0, 1.02))
    panels[0].legend(fontsize=7, ncols=2)
    return figure


def collect_rival_scores(scores: Tensor, first_boxes: Tensor, threshold: float) -> Tensor:
    """Maps one image's `scores` [layers, Q] to [pairs, 2, layers]: the scores of each detection and its rival.

    The rival is the query with the highest first-layer score among those whose final score is below `threshold` and
    whose first-layer box has an IoU above 0.5 with the detection's.
    """
    is_detected = scores[-1] >= threshold
    rival_mask = (compute_iou(first_boxes[is_detected, None], first_boxes[None]) > 0.5) & ~is_detected
    rival_indices = (scores[0] * rival_mask).argmax(1)
    return torch.stack([scores.T[is_detected], scores.T[rival_indices]], 1)[rival_mask.any(1)]


def draw_rival_scores(pairs: Tensor) -> Figure:
    figure, (panel,) = create_figure_grid(1, columns=1, width=6)
    layers = range(1, pairs.shape[2] + 1)
    for name, scores in zip(("leading query", "trailing query"), pairs.unbind(1), strict=True):
        lower_quartile, median, upper_quartile = scores.quantile(torch.tensor([0.25, 0.5, 0.75]), 0)
        panel.plot(layers, median, "o-", label=name)
        panel.fill_between(layers, lower_quartile, upper_quartile, alpha=0.2)
    title = f"Scores of {len(pairs)} competing pairs: median and quartiles"
    panel.set(title=title, xlabel="decoder layer", ylabel="score", xticks=layers, ylim=(0, 1))
    panel.legend()
    return figure
