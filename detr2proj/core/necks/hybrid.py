"""RT-DETR's hybrid encoder: attention within the coarsest map, then convolutions from coarse to fine and back."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..attention.dense import DenseEncoderAttention
from ..convolution import ConvNorm, RepConv
from ..encoders.transformer import EncoderLayer
from ..layers import FeedForward
from ..regions import compile_region
from .tokens import flatten_levels


class CrossStageBlock(nn.Module):
    """The sum of `depth` RepVGG blocks and a bypass, both of width `outputs`."""

    def __init__(self, inputs: int, outputs: int, depth: int, norm: str) -> None:
        super().__init__()
        self.entry, self.bypass = (ConvNorm(inputs, outputs, norm=norm) for _ in range(2))
        self.blocks = nn.Sequential(*(RepConv(outputs, norm) for _ in range(depth)))

    def forward(self, x: Tensor) -> Tensor:
        return self.blocks(self.entry(x)) + self.bypass(x)


class CrossStageFusion(nn.Module):
    """RT-DETR's fusion of two concatenated maps of `dim` channels."""

    def __init__(self, dim: int, *, width: int, depth: int, norm: str) -> None:
        super().__init__()
        self.block = CrossStageBlock(2 * dim, width, depth, norm)
        self.output = nn.Identity() if width == dim else ConvNorm(width, dim, norm=norm)

    @compile_region(x=(2, 3))
    def forward(self, x: Tensor) -> Tensor:
        return self.output(self.block(x))


class AggregatingFusion(nn.Module):
    """D-FINE's fusion (GELAN), which concatenates its input and the outputs of two successive stages."""

    def __init__(self, dim: int, *, width: int, depth: int, norm: str) -> None:
        super().__init__()
        self.entry = ConvNorm(2 * dim, 2 * dim, norm=norm)
        self.stages = nn.ModuleList(
            nn.Sequential(CrossStageBlock(inputs, width, depth, norm), ConvNorm(width, width, 3, norm=norm))
            for inputs in (dim, width)
        )
        self.output = ConvNorm(2 * dim + 2 * width, dim, norm=norm)

    @compile_region(x=(2, 3))
    def forward(self, x: Tensor) -> Tensor:
        x = self.entry(x)
        first = self.stages[0](x.chunk(2, 1)[1])
        return self.output(torch.cat([x, first, self.stages[1](first)], 1))


def encode_cell_indices(maps: Tensor, padding: Tensor | None) -> Tensor:
    """Returns the sines and cosines [B, h * w, D] of the row and column indices of `maps` [B, D, h, w]."""
    batch, dim, height, width = maps.shape
    frequencies = 10000 ** (-torch.arange(dim // 4, device=maps.device) / (dim // 4))
    rows, columns = (torch.arange(side, device=maps.device)[:, None] * frequencies for side in (height, width))
    rows, columns = (torch.cat([angles.sin(), angles.cos()], -1) for angles in (rows, columns))
    encoding = torch.cat([rows[:, None].expand(-1, width, -1), columns.expand(height, -1, -1)], -1)
    return encoding.flatten(0, 1).expand(batch, -1, -1)


class HybridEncoder(nn.Module):
    """Returns one level of `output_dim` channels for each input map.

    light: D-FINE's form, which has depthwise downsampling and omits some activations and projections.
    """

    def __init__(
        self,
        *,
        in_channels: Sequence[int],
        dim: int,
        output_dim: int,
        heads: int,
        feed_forward_dim: int,
        build_fusion: Callable[[int], nn.Module],
        light: bool,
        norm: str,
    ) -> None:
        super().__init__()
        build_conv, fusion_indices = partial(ConvNorm, norm=norm), range(len(in_channels) - 1)
        build_linear_conv = partial(build_conv, activation="none")

        def build_downsampling() -> nn.Module:
            if light:
                return nn.Sequential(build_linear_conv(dim, dim), build_linear_conv(dim, dim, 3, stride=2, groups=dim))
            return build_conv(dim, dim, 3, stride=2)

        self.projections = nn.ModuleList(build_linear_conv(channels, dim) for channels in in_channels)
        self.layer = EncoderLayer(
            attention=DenseEncoderAttention(dim=dim, heads=heads, xavier=False),
            feed_forward=FeedForward(dim, feed_forward_dim, xavier=False, activation="gelu"),
            dim=dim,
            dropout=0.0,
        )
        self.laterals = nn.ModuleList((build_linear_conv if light else build_conv)(dim, dim) for _ in fusion_indices)
        self.top_down = nn.ModuleList(build_fusion(dim) for _ in fusion_indices)
        self.downsamplings = nn.ModuleList(build_downsampling() for _ in fusion_indices)
        self.bottom_up = nn.ModuleList(build_fusion(dim) for _ in fusion_indices)
        self.outputs = nn.ModuleList(
            nn.Identity() if light and dim == output_dim else build_linear_conv(dim, output_dim) for _ in in_channels
        )

    def forward(self, maps: Sequence[Tensor], padding: Tensor | None) -> list[Tensor]:
        *finer_maps, x = (project(x) for project, x in zip(self.projections, maps, strict=True))
        x = self.layer(flatten_levels([x], padding, encode_cell_indices)).transpose(1, 2).reshape_as(x)
        coarser_maps = []
        for lateral, fuse in zip(self.laterals, self.top_down, strict=True):
            coarser_maps.append(lateral(x))
            finer = finer_maps.pop()
            x = fuse(torch.cat([F.interpolate(coarser_maps[-1], finer.shape[2:]), finer], 1))
        levels = [x]
        for downsample, fuse in zip(self.downsamplings, self.bottom_up, strict=True):
            levels.append(fuse(torch.cat([downsample(levels[-1]), coarser_maps.pop()], 1)))
        return [project(x) for project, x in zip(self.outputs, levels, strict=True)]
