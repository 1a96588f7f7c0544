"""A simple feature pyramid (after ViTDet), which derives levels of several strides from a ViT's maps."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..convolution import ChannelNorm


class SimplePyramid(nn.Module):
    """The first level has twice the resolution of the input maps, and each further level has half of the previous."""

    def __init__(self, *, in_channels: Sequence[int], dim: int, num_levels: int) -> None:
        super().__init__()
        self.projections = nn.ModuleList(
            nn.Conv2d(sum(in_channels), dim if level else 4 * dim, 1) for level in range(num_levels)
        )
        self.norms = nn.ModuleList(ChannelNorm(dim) for _ in range(num_levels))

    def forward(self, maps: Sequence[Tensor], padding: Tensor | None) -> list[Tensor]:
        x = torch.cat(list(maps), 1)
        levels = [F.pixel_shuffle(self.projections[0](x), 2)]
        for index, project in enumerate(list(self.projections)[1:]):
            x = F.avg_pool2d(x, 2, ceil_mode=True) if index else x
            levels.append(project(x))
        return [norm(level) for norm, level in zip(self.norms, levels, strict=True)]
