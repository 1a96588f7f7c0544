"""Class losses. Each defines the probabilities, the matching cost and the loss of class logits."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from ..structures import ClassTargets


class ClassLoss(Protocol):
    @property
    def has_background(self) -> bool:
        """Returns whether the class head has an extra, last channel for "no object"."""

    def probabilities(self, logits: Tensor) -> Tensor:
        """Converts `logits` [..., channels] to one probability per foreground channel."""

    def cost(self, probability: Tensor) -> Tensor:
        """Returns the cost of matching a query to an object whose class it predicts with `probability`."""

    def __call__(self, logits: Tensor, targets: ClassTargets, num_objects: Tensor) -> Tensor:
        """Returns one loss per layer for `logits` [layers, B, Q, channels]."""


@dataclass(frozen=True)
class SoftmaxLoss:
    """DETR's cross-entropy."""

    background_weight: float = 0.1
    has_background = True

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1)[..., :-1]

    def cost(self, probability: Tensor) -> Tensor:
        return -probability

    def __call__(self, logits: Tensor, targets: ClassTargets, num_objects: Tensor) -> Tensor:
        background = logits.shape[-1] - 1
        labels = torch.where(targets.labels < 0, background, targets.labels)
        weights = torch.where(labels == background, self.background_weight, 1.0)
        if targets.active is not None:
            weights = weights * targets.active
        losses = -logits.log_softmax(-1).gather(-1, labels[..., None])[..., 0]
        return (weights * losses).sum((1, 2)) / weights.sum((1, 2)).clamp(min=1e-6)


@dataclass(frozen=True)
class FocalLoss:
    """Sigmoid focal loss."""

    alpha: float = 0.25
    gamma: float = 2.0
    has_background = False

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def cost(self, probability: Tensor) -> Tensor:
        positive_cost = -self.alpha * (1 - probability) ** self.gamma * torch.log(probability + 1e-8)
        negative_cost = -(1 - self.alpha) * probability**self.gamma * torch.log(1 - probability + 1e-8)
        return positive_cost - negative_cost

    def compute_positive_targets(self, targets: ClassTargets) -> Tensor:
        """Returns the target probability [K, B, Q] of each query for its assigned object's class."""
        return torch.ones_like(targets.labels, dtype=torch.float32)

    def _compute_focal_weight(self, error: Tensor) -> Tensor:
        """Returns `abs(error) ** gamma`. The clamp keeps the gradient finite at 0 if `gamma` is below 1."""
        return error.square() if self.gamma == 2 else error.abs().clamp(min=1e-12) ** self.gamma

    def compute_negative_losses(self, logits: Tensor) -> Tensor:
        """Returns the loss of each of `logits` for a target of 0."""
        return (1 - self.alpha) * self._compute_focal_weight(logits.sigmoid()) * F.softplus(logits)

    def compute_positive_losses(self, logits: Tensor, expected: Tensor) -> Tensor:
        """Returns the loss of `logits` [K, B, Q] at the assigned classes, given `compute_positive_targets`."""
        return self.alpha * self._compute_focal_weight(expected - logits.sigmoid()) * _compute_entropy(logits, expected)

    def __call__(self, logits: Tensor, targets: ClassTargets, num_objects: Tensor) -> Tensor:
        is_positive = targets.labels[..., None] == torch.arange(logits.shape[-1], device=logits.device)
        negative = self.compute_negative_losses(logits).masked_fill(is_positive, 0).sum(-1)
        target_logits = logits.gather(-1, targets.labels.clamp(min=0)[..., None])[..., 0]
        positive = self.compute_positive_losses(target_logits, self.compute_positive_targets(targets))
        losses = torch.where(targets.labels < 0, 0, positive) + negative
        return (losses if targets.active is None else losses * targets.active).sum((1, 2)) / num_objects


def _compute_entropy(logits: Tensor, expected: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, expected, reduction="none")


class PositionSupervisedLoss(FocalLoss):
    """Stable-DINO: a matched query's target is its IoU squared, scaled so that each image's maximum is 1."""

    def compute_positive_targets(self, targets: ClassTargets) -> Tensor:
        if targets.iou is None:
            return super().compute_positive_targets(targets)
        quality = targets.iou.square()
        return quality / F.pad(quality, (0, 1), value=1e-8).amax(-1, keepdim=True)


class VarifocalLoss(FocalLoss):
    """RT-DETR and D-FINE: a matched query's IoU is both its target and its weight."""

    def compute_positive_targets(self, targets: ClassTargets) -> Tensor:
        return super().compute_positive_targets(targets) if targets.iou is None else targets.iou

    def compute_negative_losses(self, logits: Tensor) -> Tensor:
        return (1 - self.alpha) * self._compute_focal_weight(logits.detach().sigmoid()) * F.softplus(logits)

    def compute_positive_losses(self, logits: Tensor, expected: Tensor) -> Tensor:
        return expected * _compute_entropy(logits, expected)


class MatchabilityAwareLoss(VarifocalLoss):
    """DEIM: the target is IoU ** 1.5, and matches with a low IoU keep their full weight."""

    exponent = 1.5

    def compute_negative_losses(self, logits: Tensor) -> Tensor:
        return logits.detach().sigmoid() ** self.exponent * F.softplus(logits)

    def compute_positive_losses(self, logits: Tensor, expected: Tensor) -> Tensor:
        return _compute_entropy(logits, expected**self.exponent)


class IouAwareLoss(VarifocalLoss):
    """LW-DETR and RF-DETR: the target is a weighted geometric mean of the query's probability and its IoU."""

    def compute_negative_losses(self, logits: Tensor) -> Tensor:
        return self._compute_focal_weight(logits.sigmoid()) * F.softplus(logits)

    def compute_positive_losses(self, logits: Tensor, expected: Tensor) -> Tensor:
        mean = logits.detach().sigmoid() ** self.alpha * expected ** (1 - self.alpha)
        return _compute_entropy(logits, mean.clamp(min=0.01))
