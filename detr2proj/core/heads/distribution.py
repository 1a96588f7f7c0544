"""D-FINE's heads: every layer refines a probability distribution over the offset of each edge of one base box."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ..boxes import BoxCoder, convert_from_corners, convert_to_corners
from ..layers import MLP, call_in_float32
from ..regions import compile_region
from ..structures import Predictions, Queries
from .mlp import build_box_head, build_class_head

BIN_COUNT = 33
_TOP_BIN_COUNT, _QUALITY_WIDTH = 4, 64


@dataclass(frozen=True)
class Bins:
    """The bins' offsets, in box sides, range from `-limit` to `limit`. A larger `scale` concentrates them near 0."""

    scale: float = 4.0
    limit: float = 1.0

    def compute_values(self, device: torch.device | None = None) -> Tensor:
        steps = torch.arange(BIN_COUNT, device=device) - BIN_COUNT // 2
        growth = (1 + self.scale * self.limit / 2) ** (steps.abs() / (BIN_COUNT // 2 - 1))
        return steps.sign() * torch.where(steps.abs() == BIN_COUNT // 2, self.limit, (growth - 1) / self.scale)


def compute_edge_units(boxes: Tensor) -> Tensor:
    """Returns the displacement of the left, top, right and bottom edge that an outward offset of 1 causes."""
    return torch.cat([-boxes[..., 2:], boxes[..., 2:]], -1)


def move_edges(base_boxes: Tensor, probabilities: Tensor, bin_values: Tensor) -> Tensor:
    """Moves each edge of `base_boxes` [..., 4] by its expected offset under `probabilities` [..., 4, bins]."""
    offsets = (probabilities * bin_values).sum(-1)
    return convert_from_corners(convert_to_corners(base_boxes) + offsets * compute_edge_units(base_boxes))


@dataclass(frozen=True)
class DistributionPredictions(Predictions):
    bin_logits: Tensor  # [B, Q, 4, bins]
    base_boxes: Tensor  # [B, Q, 4], detached


class DistributionHeads(nn.Module):
    """In training, the base box and the first layer's plain class logits are one more supervised output."""

    needs = frozenset({"reference"})
    provides = frozenset({"edge_distributions"})
    bin_values: Tensor

    def __init__(self, *, dim: int, num_channels: int, num_layers: int, bins: Bins, box_coder: BoxCoder) -> None:
        super().__init__()
        self.box_coder, self.base_box, layers = box_coder, build_box_head(dim), range(num_layers)
        self.classes = nn.ModuleList(build_class_head(dim, num_channels) for _ in layers)
        self.bins = nn.ModuleList(build_box_head(dim, code_size=4 * BIN_COUNT) for _ in layers)
        self.quality = nn.ModuleList(MLP(4 * (_TOP_BIN_COUNT + 1), _QUALITY_WIDTH, 1).zero_last_layer() for _ in layers)
        self.register_buffer("bin_values", bins.compute_values(), persistent=False)

    def forward(self, layer: int, queries: Queries) -> tuple[Predictions, Queries]:
        x, preliminary = queries.content, None
        if layer == 0:
            base_boxes = self.box_coder.apply_deltas(queries.reference, call_in_float32(self.base_box, x))
            state = (base_boxes.detach(), base_boxes.new_zeros(*base_boxes.shape, BIN_COUNT), torch.zeros_like(x))
            if self.training:
                logits = call_in_float32(self.classes[0], x)
                preliminary = DistributionPredictions(logits, base_boxes, state[1], state[0])
            queries = replace(queries, head_state=state)
        heads = self.classes[layer], self.bins[layer], self.quality[layer]
        predictions = self._refine_distributions(*heads, x, *queries.head_state)
        state = (predictions.base_boxes, predictions.bin_logits, x.detach())
        queries = replace(queries, reference=predictions.boxes.detach(), head_state=state)
        return replace(predictions, preliminary=preliminary), queries

    @compile_region()
    def _refine_distributions(
        self,
        classes: nn.Module,
        bins: nn.Module,
        quality: nn.Module,
        x: Tensor,
        base_boxes: Tensor,
        bin_logits: Tensor,
        previous_x: Tensor,
    ) -> DistributionPredictions:
        bin_logits = bin_logits + call_in_float32(bins, x + previous_x).unflatten(-1, (4, -1))
        probabilities = bin_logits.softmax(-1)
        top_probabilities = probabilities.topk(_TOP_BIN_COUNT).values
        bin_statistics = torch.cat([top_probabilities, top_probabilities.mean(-1, keepdim=True)], -1).flatten(-2)
        logits = call_in_float32(classes, x) + call_in_float32(quality, bin_statistics)
        boxes = move_edges(base_boxes, probabilities, self.bin_values)
        return DistributionPredictions(logits, boxes, bin_logits, base_boxes)
