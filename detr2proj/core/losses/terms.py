"""Loss terms. Each computes a matching cost and a loss, and stores the weights of both."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from ..boxes import BoxCoder, compute_generalized_iou
from ..structures import Assignment, ClassTargets, Predictions, Targets
from .class_losses import ClassLoss


class LossTerm(Protocol):
    """A matching cost and a loss. `predictions` contains one query group's outputs, with a leading axis of K layers.

    If the criterion pools pairs, a term with a true `uses_pooled_pairs` attribute receives the pooled assignment.
    """

    @property
    def name(self) -> str:
        """Returns the name under which the term's losses are logged: `loss_<name>[_<layer>][_<group>]`."""

    def compute_cost(self, predictions: Predictions, targets: Targets) -> Tensor | None:
        """Returns the weighted cost [K, B, N, Q] of each (target slot, query) pair, or None if the term has no cost."""

    def compute_loss(
        self, predictions: Predictions, targets: Targets, assignment: Assignment, normaliser: Tensor
    ) -> Tensor | dict[str, Tensor]:
        """Returns the weighted loss of each of the last k <= K layers, or several such losses by name.

        `normaliser` is the number of positive queries.
        """


@dataclass(frozen=True)
class ClassTerm:
    """Applies a `ClassLoss`.

    position_modulated (Stable-DINO): the cost scales each class probability by the box's normalised GIoU.
    fixed_weight, fixed_iou_targets: the weight and target type for a fixed assignment, such as denoising's.
    """

    class_loss: ClassLoss
    box_coder: BoxCoder
    cost_weight: float
    weight: float
    fixed_weight: float
    fixed_iou_targets: bool = False
    position_modulated: bool = False
    name: str = "ce"

    def compute_cost(self, predictions: Predictions, targets: Targets) -> Tensor:
        images = torch.arange(targets.labels.shape[0], device=targets.labels.device)[:, None]
        probability = self.class_loss.probabilities(predictions.logits).transpose(2, 3)[:, images, targets.labels]
        if self.position_modulated and probability.numel():
            giou = compute_generalized_iou(predictions.boxes[:, :, None], targets.boxes[:, :, None])
            quality = torch.where(targets.valid[..., None], (giou + 1) / 2, 0)
            probability = probability * (quality / quality.amax((2, 3), keepdim=True).clamp(min=1e-8)).sqrt()
        return self.cost_weight * self.class_loss.cost(probability)

    def compute_loss(
        self, predictions: Predictions, targets: Targets, assignment: Assignment, normaliser: Tensor
    ) -> Tensor:
        logits, iou = predictions.logits, None
        labels = assignment.scatter_to_queries(assignment.gather_targets(targets.labels), logits, default=-1)
        if self.fixed_iou_targets or not assignment.is_fixed:
            boxes = assignment.gather_queries(predictions.boxes.detach()), assignment.gather_targets(targets.boxes)
            iou = assignment.scatter_to_queries(self.box_coder.compute_iou(*boxes), logits, default=0)
        weight = self.fixed_weight if assignment.is_fixed else self.weight
        return weight * self.class_loss(logits, ClassTargets(labels, iou, assignment.active), normaliser)


@dataclass(frozen=True)
class BoxTerm:
    """A term whose cost and loss are the same distance between two boxes."""

    name: str
    cost_weight: float
    weight: float
    uses_pooled_pairs = True

    def compute_distance(self, predicted: Tensor, expected: Tensor) -> Tensor:
        raise NotImplementedError

    def compute_cost(self, predictions: Predictions, targets: Targets) -> Tensor:
        return self.cost_weight * self.compute_distance(predictions.boxes[:, :, None], targets.boxes[:, :, None])

    def compute_loss(
        self, predictions: Predictions, targets: Targets, assignment: Assignment, normaliser: Tensor
    ) -> Tensor:
        predicted, expected = assignment.gather_queries(predictions.boxes), assignment.gather_targets(targets.boxes)
        return self.weight * assignment.sum_pairs(self.compute_distance(predicted, expected)) / normaliser


class L1Term(BoxTerm):
    def compute_distance(self, predicted: Tensor, expected: Tensor) -> Tensor:
        # Summed one coordinate at a time, so that the cost allocates no [K, B, N, Q, 4] tensor.
        first, *others = ((a - b).abs() for a, b in zip(predicted.unbind(-1), expected.unbind(-1), strict=True))
        return sum(others, first)


class Code3dTerm(L1Term):
    """PETR's L1 distance between box codes. The velocity has a reduced weight in the loss, and none in the cost."""

    needs = frozenset({"cameras"})
    velocity_weight = 0.2

    def compute_cost(self, predictions: Predictions, targets: Targets) -> Tensor:
        predicted, expected = predictions.boxes[:, :, None, :, :-2], targets.boxes[:, :, None, :-2]
        return self.cost_weight * super().compute_distance(predicted, expected)

    def compute_distance(self, predicted: Tensor, expected: Tensor) -> Tensor:
        errors = (predicted - expected).abs()
        return errors[..., :-2].sum(-1) + self.velocity_weight * errors[..., -2:].sum(-1)


class GeneralizedIouTerm(BoxTerm):
    needs = frozenset({"boxes_2d"})

    def compute_distance(self, predicted: Tensor, expected: Tensor) -> Tensor:
        return 1 - compute_generalized_iou(predicted, expected)
