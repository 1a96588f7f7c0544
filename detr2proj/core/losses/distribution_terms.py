"""D-FINE's losses on the edge distributions. Neither has a matching cost, or a loss for the proposals."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from ..boxes import compute_iou, convert_to_corners
from ..heads.distribution import BIN_COUNT, Bins, DistributionPredictions, compute_edge_units
from ..structures import Assignment, Predictions, Targets

_TEMPERATURE = 5.0


@dataclass(frozen=True)
class DistributionTerm:
    name: str
    weight: float
    needs = frozenset({"edge_distributions"})
    uses_pooled_pairs = True

    def compute_cost(self, predictions: Predictions, targets: Targets) -> None:
        return None

    def compute_loss(
        self, predictions: Predictions, targets: Targets, assignment: Assignment, normaliser: Tensor
    ) -> dict[str, Tensor]:
        if not isinstance(predictions, DistributionPredictions):
            return {}
        layers = predictions.map_tensors(lambda tensor: tensor[1:])  # the preliminary output has no distributions
        assignment = assignment.select_last_layers(len(layers.boxes))
        expected = assignment.gather_targets(targets.boxes)
        iou = compute_iou(assignment.gather_queries(layers.boxes.detach()), expected)
        return {self.name: self.weight * self.compute_layer_losses(layers, assignment, expected, iou, normaliser)}

    def compute_layer_losses(
        self, layers: DistributionPredictions, assignment: Assignment, expected: Tensor, iou: Tensor, normaliser: Tensor
    ) -> Tensor:
        """Returns one loss per layer. `expected` [B, M, 4] and `iou` [K, B, M] describe the assigned pairs."""
        raise NotImplementedError


@dataclass(frozen=True)
class BinTerm(DistributionTerm):
    """Fine-grained localisation: cross-entropy with the two bins around each edge's true offset, weighted by IoU."""

    bins: Bins

    def compute_layer_losses(
        self, layers: DistributionPredictions, assignment: Assignment, expected: Tensor, iou: Tensor, normaliser: Tensor
    ) -> Tensor:
        base_boxes, values = assignment.gather_queries(layers.base_boxes), self.bins.compute_values(iou.device)
        offsets = (convert_to_corners(expected) - convert_to_corners(base_boxes)) / compute_edge_units(base_boxes)
        offsets = offsets.nan_to_num(0).clamp(-self.bins.limit, self.bins.limit)[..., None]
        lower = ((offsets >= values).sum(-1, keepdim=True) - 1).clamp(0, BIN_COUNT - 2)
        upper_weight = (offsets - values[lower]) / (values[lower + 1] - values[lower])
        log_probabilities = assignment.gather_queries(layers.bin_logits).log_softmax(-1)
        entropy = -log_probabilities.gather(-1, lower).lerp(log_probabilities.gather(-1, lower + 1), upper_weight)
        return assignment.sum_pairs(iou * entropy.sum((-2, -1))) / normaliser


class SelfDistillationTerm(DistributionTerm):
    """Distils the last layer's distributions into every layer's, balancing assigned and unassigned queries."""

    def compute_layer_losses(
        self, layers: DistributionPredictions, assignment: Assignment, expected: Tensor, iou: Tensor, normaliser: Tensor
    ) -> Tensor:
        iou = assignment.scatter_to_queries(iou, layers.logits, default=-1)
        is_assigned, log_probabilities = iou >= 0, (layers.bin_logits / _TEMPERATURE).log_softmax(-1)
        is_unassigned = ~is_assigned if assignment.active is None else ~is_assigned & assignment.active
        teacher = log_probabilities[-1:].detach().expand_as(log_probabilities)
        divergence = F.kl_div(log_probabilities, teacher, reduction="none", log_target=True).sum(-1).mean(-1)
        confidence = layers.logits[-1].detach().sigmoid().amax(-1)
        losses = _TEMPERATURE**2 * torch.where(is_assigned, iou, confidence) * divergence
        assigned_mean, unassigned_mean = (
            (losses * mask).sum((1, 2)) / mask.sum((1, 2)).clamp(min=1) for mask in (is_assigned, is_unassigned)
        )
        fraction = assignment.main_matched_fraction
        fraction = is_assigned.float().mean((1, 2)) if fraction is None else fraction
        return unassigned_mean.lerp(assigned_mean, fraction.sqrt() / (fraction.sqrt() + (1 - fraction).sqrt()))
