"""Mask loss terms. Each term returns two losses, `mask` and `dice`, and decodes only the assigned queries."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..masks import sampling
from ..structures import Assignment, Predictions, Targets

_OVERSAMPLING, _UNCERTAIN_FRACTION = 3, 0.75  # parameters of Mask DINO's importance sampling
_REGION_SCALE, _REGION_GRID_SIDE = 1.3, 24  # the sampled region's size relative to the target box; points per side


def _compute_dice(intersection: Tensor, total: Tensor) -> Tensor:
    return 1 - (2 * intersection + 1) / (total + 1)


@dataclass(frozen=True)
class MaskTerm:
    """Computes binary cross-entropy and Dice loss on the points that `sample_pairs` selects."""

    mask_weight: float
    dice_weight: float
    name = "mask"
    needs = frozenset({"masks"})
    provides = frozenset({"mask_loss"})

    def sample_pairs(self, predictions: Predictions, targets: Targets, assignment: Assignment) -> tuple[Tensor, Tensor]:
        """Returns mask logits [k, B, M, P] for the last k layers, and target values that broadcast to that shape."""
        raise NotImplementedError

    def compute_pixel_losses(self, logits: Tensor, expected: Tensor) -> Tensor:
        return F.softplus(logits) - logits * expected

    def compute_cost(self, predictions: Predictions, targets: Targets) -> Tensor | None:
        return None

    def compute_loss(
        self, predictions: Predictions, targets: Targets, assignment: Assignment, normaliser: Tensor
    ) -> dict[str, Tensor]:
        if predictions.mask_decoder is None:  # encoder proposals that have no masks
            return {}
        logits, expected = self.sample_pairs(predictions, targets, assignment)
        probabilities, valid = logits.sigmoid(), assignment.valid[-len(logits) :]
        dice = _compute_dice((probabilities * expected).sum(-1), probabilities.sum(-1) + expected.sum(-1))
        losses = {
            "mask": self.mask_weight * self.compute_pixel_losses(logits, expected).mean(-1),
            "dice": self.dice_weight * dice,
        }
        return {name: torch.where(valid, loss, 0).sum((1, 2)) / normaliser for name, loss in losses.items()}


def _decode_pairs(predictions: Predictions, assignment: Assignment, layer_count: int) -> Tensor:
    """Returns the assigned queries' mask logits [k, B, M, h, w] for the last k = `layer_count` layers."""
    assert predictions.hidden is not None and predictions.mask_decoder is not None
    hidden, boxes = (
        assignment.gather_queries(values)[-layer_count:].transpose(0, 1).flatten(1, 2)
        for values in (predictions.hidden, predictions.boxes)
    )
    return predictions.mask_decoder.compute_logits(hidden, boxes).unflatten(1, (layer_count, -1)).transpose(0, 1)


class DenseMaskTerm(MaskTerm):
    """Computes DETR's focal and Dice losses over every pixel of the padded input, for the last layer only."""

    def sample_pairs(self, predictions: Predictions, targets: Targets, assignment: Assignment) -> tuple[Tensor, Tensor]:
        assert targets.masks is not None
        logits = F.interpolate(_decode_pairs(predictions, assignment, 1)[0], targets.masks.shape[2:], mode="bilinear")
        return logits.flatten(2)[None], assignment.gather_targets(targets.masks).flatten(2).float()

    def compute_pixel_losses(self, logits: Tensor, expected: Tensor) -> Tensor:
        weights = (0.75 - 0.5 * expected) * (expected - logits.sigmoid()).square()  # alpha = 0.25, gamma = 2
        return weights * super().compute_pixel_losses(logits, expected)


@dataclass(frozen=True)
class PointMaskTerm(MaskTerm):
    """Computes Mask DINO's matching cost on uniform points, and its loss on the most uncertain and uniform points.

    All masks and layers of an image share the candidate points, so no full mask is computed. The official code samples
    points per mask, which gives the same expected loss.
    """

    mask_cost_weight: float
    dice_cost_weight: float
    point_count: int
    needs = frozenset({"masks", "point_sampling"})

    def compute_cost(self, predictions: Predictions, targets: Targets) -> Tensor | None:
        decoder: Any = predictions.mask_decoder
        if decoder is None or targets.masks is None:
            return None
        points = sampling.draw_points(len(targets.masks), self.point_count, targets.masks.device)
        logits, expected = (
            decoder.sample_logits(predictions.hidden, points),
            sampling.sample_points(targets.masks, points),
        )
        entropy = (F.softplus(logits).sum(-1)[:, :, None] - expected @ logits.mT) / self.point_count
        probabilities = logits.sigmoid()
        dice = _compute_dice(
            expected @ probabilities.mT, probabilities.sum(-1)[:, :, None] + expected.sum(-1)[..., None]
        )
        return self.mask_cost_weight * entropy + self.dice_cost_weight * dice

    def sample_pairs(self, predictions: Predictions, targets: Targets, assignment: Assignment) -> tuple[Tensor, Tensor]:
        decoder: Any = predictions.mask_decoder
        assert predictions.hidden is not None and targets.masks is not None
        candidate_count, uncertain_count = _OVERSAMPLING * self.point_count, int(_UNCERTAIN_FRACTION * self.point_count)
        counts = (candidate_count, self.point_count - uncertain_count)
        points = torch.cat([sampling.draw_points(len(targets.masks), n, targets.masks.device) for n in counts], 1)
        logits = decoder.sample_logits(assignment.gather_queries(predictions.hidden), points)
        expected = assignment.gather_targets(sampling.sample_points(targets.masks, points))

        uncertain = (
            logits.detach()[..., :candidate_count].abs().topk(uncertain_count, largest=False, sorted=False).indices
        )
        uniform = torch.arange(candidate_count, points.shape[1], device=points.device).expand(*logits.shape[:3], -1)
        indices = torch.cat([uncertain, uniform], -1)
        return logits.gather(-1, indices), expected.expand_as(logits).gather(-1, indices)


class RegionMaskTerm(MaskTerm):
    """Computes the loss on a jittered grid around each target box, so the sample count is independent of object size.

    Pixels outside the grid are not supervised, so inference must crop each mask to its box.
    """

    needs = frozenset({"masks", "box_prior"})

    def sample_pairs(self, predictions: Predictions, targets: Targets, assignment: Assignment) -> tuple[Tensor, Tensor]:
        assert targets.masks is not None
        cells = torch.arange(_REGION_GRID_SIDE, dtype=torch.float32, device=targets.masks.device)
        jitter = sampling.draw_points(len(targets.masks), _REGION_GRID_SIDE**2, cells.device)
        offsets = _REGION_SCALE * ((torch.cartesian_prod(cells, cells) + jitter) / _REGION_GRID_SIDE - 0.5)
        points = targets.boxes[:, :, None, :2] + offsets[:, None] * targets.boxes[:, :, None, 2:]  # [B, N, P, 2]
        expected = assignment.gather_targets(_sample_each_map(targets.masks, points))

        logits = _decode_pairs(predictions, assignment, len(predictions.boxes)).transpose(0, 1)
        pair_points = assignment.gather_targets(points)[:, None].expand(-1, logits.shape[1], -1, -1, -1)
        return _sample_each_map(logits, pair_points).transpose(0, 1), expected


def _sample_each_map(maps: Tensor, points: Tensor) -> Tensor:
    """Samples each of `maps` [..., h, w] at its own `points` [..., P, 2], and returns [..., P]."""
    return sampling.sample_points(maps.flatten(0, -3)[:, None], points.flatten(0, -3), "border").view(points.shape[:-1])
