"""Bilinear sampling of feature maps and masks at points."""

import torch
from torch import Tensor
from torch.nn import functional as F


def draw_points(image_count: int, point_count: int, device: torch.device) -> Tensor:
    """Returns points [`image_count`, `point_count`, 2], sampled uniformly as fractions of the padded input."""
    return torch.rand(image_count, point_count, 2, device=device)


def sample_points(maps: Tensor, points: Tensor, padding_mode: str = "zeros") -> Tensor:
    """Returns bilinear samples [B, C, P] of `maps` [B, C, h, w] at `points` [B, P, 2], which are (x, y) in [0, 1]."""
    grid = 2 * points[:, None] - 1
    return F.grid_sample(maps.float(), grid, padding_mode=padding_mode, align_corners=False)[:, :, 0]
