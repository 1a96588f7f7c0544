"""Box geometry. Functions of two boxes broadcast, so `a[:, None]` against `b[None]` gives all pairs."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

_MIN_AREA = torch.finfo(torch.float32).tiny ** 0.5  # keeps 0 / 0 and its gradient finite for empty boxes


def convert_to_corners(boxes: Tensor) -> Tensor:
    """Converts (cx, cy, w, h) to (left, top, right, bottom). A negative size counts as 0."""
    centre, size = boxes[..., :2], boxes[..., 2:].clamp(min=0)
    return torch.cat([centre - size / 2, centre + size / 2], -1)


def convert_from_corners(corners: Tensor) -> Tensor:
    low, high = corners[..., :2], corners[..., 2:]
    return torch.cat([(low + high) / 2, high - low], -1)


def compute_logit(fraction: Tensor, eps: float) -> Tensor:
    fraction = fraction.clamp(0, 1)
    return torch.log(fraction.clamp(min=eps) / (1 - fraction).clamp(min=eps))


def _split_edges(boxes: Tensor) -> tuple[Tensor, ...]:
    """Returns left, top, right and bottom as contiguous tensors, so that broadcasting them vectorises."""
    return convert_to_corners(boxes).movedim(-1, 0).contiguous().unbind()


def _compute_intersection_and_union(a: tuple[Tensor, ...], b: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
    width = (torch.minimum(a[2], b[2]) - torch.maximum(a[0], b[0])).clamp(min=0)
    height = (torch.minimum(a[3], b[3]) - torch.maximum(a[1], b[1])).clamp(min=0)
    intersection = width * height
    areas = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1])
    return intersection, (areas - intersection).clamp(min=_MIN_AREA)


def compute_iou(first: Tensor, second: Tensor) -> Tensor:
    intersection, union = _compute_intersection_and_union(_split_edges(first), _split_edges(second))
    return intersection / union


def compute_generalized_iou(first: Tensor, second: Tensor) -> Tensor:
    a, b = _split_edges(first), _split_edges(second)
    intersection, union = _compute_intersection_and_union(a, b)
    width = torch.maximum(a[2], b[2]) - torch.minimum(a[0], b[0])
    height = torch.maximum(a[3], b[3]) - torch.minimum(a[1], b[1])
    enclosing_area = (width * height).clamp(min=_MIN_AREA)
    return intersection / union - (enclosing_area - union) / enclosing_area


class BoxCoder(Protocol):
    """The geometry that the heads, EASE and the class loss term use. A box is a vector of `code_size` values."""

    @property
    def code_size(self) -> int: ...

    def apply_deltas(self, reference: Tensor | None, deltas: Tensor) -> Tensor:
        """Returns boxes, given a box head's `deltas` and each query's `reference`."""

    def compute_iou(self, first: Tensor, second: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class SigmoidBoxCoder:
    """2D boxes (cx, cy, w, h). `eps` clamps the argument of the inverse sigmoid."""

    eps: float = 1e-3
    code_size: int = 4

    def apply_deltas(self, reference: Tensor | None, deltas: Tensor) -> Tensor:
        """Adds `deltas` to the reference in logit space. A reference point offsets the centre only."""
        if reference is not None:
            deltas = deltas + F.pad(compute_logit(reference, self.eps), (0, self.code_size - reference.shape[-1]))
        return deltas.sigmoid()

    def compute_iou(self, first: Tensor, second: Tensor) -> Tensor:
        return compute_iou(first, second)


@dataclass(frozen=True)
class RelativeBoxCoder(SigmoidBoxCoder):
    """RF-DETR's 2D boxes, whose deltas are relative to the reference's size, as in Faster R-CNN."""

    def apply_deltas(self, reference: Tensor | None, deltas: Tensor) -> Tensor:
        assert reference is not None
        centre, size = reference[..., :2], reference[..., 2:]
        return torch.cat([centre + deltas[..., :2] * size, size * deltas[..., 2:].exp()], -1)
