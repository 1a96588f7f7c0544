"""RF-DETR's projector (YOLOv8's C2f block), which merges a ViT's maps of equal size into one level."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..convolution import ChannelNorm, ConvNorm
from ..regions import compile_region


class Projector(nn.Module):
    def __init__(self, *, in_channels: Sequence[int], dim: int, depth: int = 3) -> None:
        super().__init__()
        width = dim // 2
        self.entry = ConvNorm(sum(in_channels), dim, norm="LN")
        self.blocks = nn.ModuleList(
            nn.Sequential(*(ConvNorm(width, width, 3, norm="LN") for _ in range(2))) for _ in range(depth)
        )
        self.output, self.norm = ConvNorm(dim + depth * width, dim, norm="LN"), ChannelNorm(dim)

    def forward(self, maps: Sequence[Tensor], padding: Tensor | None) -> list[Tensor]:
        return [self._merge_channels(torch.cat(list(maps), 1))]

    @compile_region(x=(2, 3))
    def _merge_channels(self, x: Tensor) -> Tensor:
        branches = list(self.entry(x).chunk(2, 1))
        for block in self.blocks:
            branches.append(block(branches[-1]))
        return self.norm(self.output(torch.cat(branches, 1)))
