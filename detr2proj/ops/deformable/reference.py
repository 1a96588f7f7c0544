"""The reference implementation of deformable sampling."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F


def sample_levels(value: Tensor, shapes: Sequence[tuple[int, int]], locations: Tensor, weights: Tensor) -> Tensor:
    batch, _, heads, channels = value.shape
    levels = value.to(locations.dtype).split([height * width for height, width in shapes], dim=1)
    grids = (2 * locations - 1).transpose(1, 2).flatten(0, 1)  # [B*H, Q, L, P, 2]
    weights = weights.transpose(1, 2).flatten(0, 1)[:, None]  # [B*H, 1, Q, L, P]
    per_level = []
    for index, (level, shape) in enumerate(zip(levels, shapes, strict=True)):
        maps = level.permute(0, 2, 3, 1).reshape(batch * heads, channels, *shape)
        points = F.grid_sample(maps, grids[:, :, index], "bilinear", "zeros", align_corners=False)
        per_level.append((points * weights[:, :, :, index]).sum(-1))  # [B*H, C, Q]
    total = torch.stack(per_level).sum(0)
    return total.unflatten(0, (batch, heads)).permute(0, 3, 1, 2).to(value.dtype)
