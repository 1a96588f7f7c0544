"""Our interpretation of EASE-DETR (Gao et al., CVPR 2024): gates favour the higher-scoring of overlapping queries.

    R[i, j] = sign(score[i] - score[j]) * IoU(box[i], box[j])    from the previous layer
    self-attention from i to j is multiplied by  sigmoid(MLP(R[i, j]))
    cross-attention of i is multiplied by        sigmoid(MLP(max over j of -R[i, j]))

docs/ease.md lists the details that the paper does not specify, and the choices made here.
"""

import math
from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..ops.gated_attention import RelationGate, apply_gate_mlp
from .boxes import BoxCoder
from .regions import compile_region
from .structures import Modulation, PairGate, Predictions, QueryGroup

_TIE_TOLERANCE = 1e-7  # identical queries differ by rounding error, which must count as a tie


def compute_relations(scores: Tensor, boxes: Tensor, box_coder: BoxCoder) -> Tensor:
    """Returns R [B, Q, Q] for `scores` [B, Q] and `boxes` [B, Q, 4]. R is 0 for equal scores and on the diagonal."""
    rank = F.hardshrink(scores[:, :, None] - scores[:, None], _TIE_TOLERANCE).sign()
    return rank * box_coder.compute_iou(boxes[:, :, None], boxes[:, None])


class Decay(nn.Module):
    """Computes sigmoid(MLP(r)) for each scalar r, with one output per head: [B, ...] -> [B, H, ...].

    The function is initialised to sigmoid(bias). In every second head it starts out decreasing instead: by
    `slope * r` logits for r > 0 or, if `slope` is negative, for r < 0. If `bias` is None, PyTorch initialises the MLP.
    """

    def __init__(self, *, heads: int, hidden_dim: int, bias: float | None, slope: float) -> None:
        super().__init__()
        self.initial_bias, self.initial_slope = bias, slope
        self.hidden, self.output = nn.Linear(1, hidden_dim), nn.Linear(hidden_dim, heads)
        if bias is None:
            return
        nn.init.zeros_(self.output.weight)
        nn.init.constant_(self.output.bias, bias)
        if slope:
            with torch.no_grad():
                self.hidden.weight[0], self.hidden.bias[0] = math.copysign(1, slope), 0
                self.output.weight[::2, 0] = -slope

    def compute_initial_curves(self, relation: Tensor) -> list[Tensor]:
        if self.initial_bias is None:
            return []
        ramp = (math.copysign(1, self.initial_slope) * relation).relu()
        return [(self.initial_bias - slope * ramp).sigmoid() for slope in {0.0, self.initial_slope}]

    @property
    def weights(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return self.hidden.weight, self.hidden.bias, self.output.weight, self.output.bias

    def forward(self, relation: Tensor) -> Tensor:
        return apply_gate_mlp(relation, *self.weights)


class Ease(nn.Module):
    """Gates every layer but the first. Only the main query group is gated; all other gates are 1.

    Ranking against denoising queries would leak the labels, and one-to-many queries must predict duplicates.
    """

    def __init__(
        self,
        *,
        num_layers: int,
        heads: int,
        cross_heads: int = 0,
        probabilities: Callable[[Tensor], Tensor],
        box_coder: BoxCoder,
        self_attention: bool = True,
        cross_attention: bool = True,
        hidden_dim: int = 16,
        self_bias: float | None = 4.0,
        self_slope: float = 0.0,
        cross_bias: float | None = 4.0,
        cross_slope: float = 8.0,
        renormalise: bool = False,
    ) -> None:
        super().__init__()
        self.probabilities, self.box_coder, self.renormalise = probabilities, box_coder, renormalise

        def build_decays(enabled: bool, heads: int, bias: float | None, slope: float) -> nn.ModuleList:
            count = num_layers - 1 if enabled else 0
            return nn.ModuleList(
                Decay(heads=heads, hidden_dim=hidden_dim, bias=bias, slope=slope) for _ in range(count)
            )

        self.self_decays = build_decays(self_attention, heads, self_bias, -self_slope)
        self.cross_decays = build_decays(cross_attention, cross_heads or heads, cross_bias, cross_slope)

    def forward(self, layer: int, previous: Predictions | None, groups: tuple[QueryGroup, ...]) -> Modulation:
        if previous is None:
            return Modulation()
        self_decay, cross_decay = (
            cast(Decay, decays[layer - 1]) if decays else None for decays in (self.self_decays, self.cross_decays)
        )
        main = previous.slice_queries(groups[0].span)
        relation, cross_gate = self._compare_queries(main.logits.detach(), main.boxes.detach(), cross_decay)
        count = relation.shape[1]
        if cross_gate is not None:
            cross_gate = F.pad(cross_gate, (0, 0, 0, previous.boxes.shape[1] - count), value=1.0)
        if self_decay is None:
            return Modulation(None, cross_gate)
        return Modulation(PairGate(count, RelationGate(relation, self_decay.weights), self.renormalise), cross_gate)

    @compile_region()
    def _compare_queries(
        self, logits: Tensor, boxes: Tensor, cross_decay: Decay | None
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the relations R [B, Q, Q] and the cross-attention gate [B, Q, H] (None without `cross_decay`)."""
        relation = compute_relations(self.probabilities(logits).amax(-1), boxes, self.box_coder)
        if cross_decay is None:
            return relation, None
        max_overlap = -relation.amin(-1)  # the largest IoU with any higher-scoring query
        return relation, cross_decay(max_overlap).transpose(1, 2)
