"""3D boxes in the lidar frame: (x, y, z, width, length, height, yaw, vx, vy), in metres, radians and seconds.

The network regresses PETR's code: (x, y, log w, log l, z, log h, -cos yaw, -sin yaw, vx, vy).
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from .boxes import compute_iou, compute_logit

LOGIT_EPS = 1e-5
_MAX_LOG_SIZE = 5

Range = tuple[tuple[float, float], ...]  # (minimum, maximum) for x, y and z


def encode_boxes(boxes: Tensor) -> Tensor:
    x, y, z, width, length, height, yaw, vx, vy = boxes.unbind(-1)
    return torch.stack([x, y, width.log(), length.log(), z, height.log(), -yaw.cos(), -yaw.sin(), vx, vy], -1)


def decode_boxes(codes: Tensor) -> Tensor:
    x, y, log_width, log_length, z, log_height, cosine, sine, vx, vy = codes.unbind(-1)
    sizes = (log_size.exp() for log_size in (log_width, log_length, log_height))
    return torch.stack([x, y, z, *sizes, torch.atan2(-sine, -cosine), vx, vy], -1)


@dataclass(frozen=True)
class Box3dCoder:
    """References are fractions of `detection_range`. `margin` is added to each width and length in `compute_iou`."""

    detection_range: Range
    margin: float = 0.0
    code_size: int = 10

    def apply_deltas(self, reference: Tensor | None, deltas: Tensor) -> Tensor:
        assert reference is not None
        values, logits = list(deltas.unbind(-1)), compute_logit(reference, LOGIT_EPS).unbind(-1)
        for index, logit, (low, high) in zip((0, 1, 4), logits, self.detection_range, strict=True):
            values[index] = low + (high - low) * (values[index] + logit).sigmoid()
        return torch.stack(values, -1)

    def compute_footprints(self, codes: Tensor) -> Tensor:
        """Returns the axis-aligned rectangle (cx, cy, w, h) around each box, seen from above."""
        width, length = (codes[..., 2:4].clamp(-_MAX_LOG_SIZE, _MAX_LOG_SIZE).exp() + self.margin).unbind(-1)
        cosine, sine = torch.nn.functional.normalize(codes[..., 6:8], dim=-1).abs().unbind(-1)
        sides = torch.stack([length * cosine + width * sine, length * sine + width * cosine], -1)
        return torch.cat([codes[..., :2], sides], -1)

    def compute_iou(self, first: Tensor, second: Tensor) -> Tensor:
        return compute_iou(self.compute_footprints(first), self.compute_footprints(second))
