"""DETR's mask head: each query's attention maps, upsampled by a small FPN."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..layers import Linear, build_kaiming_convolution
from ..structures import Features


def _build_norm(channels: int) -> nn.GroupNorm:
    return nn.GroupNorm(math.gcd(8, channels), channels)


def _build_block(in_channels: int, out_channels: int) -> nn.Sequential:
    conv = build_kaiming_convolution(in_channels, out_channels, 3)
    return nn.Sequential(OrderedDict(conv=conv, norm=_build_norm(out_channels), relu=nn.ReLU(inplace=True)))


class AttentionFpnHead(nn.Module):
    """DETR's mask head. `in_channels` lists the channel counts of the FPN's backbone maps, coarsest first."""

    needs = frozenset({"mask_task", "mask_loss"})
    provides = frozenset({"masks"})

    def __init__(self, *, dim: int, heads: int, in_channels: Sequence[int]) -> None:
        super().__init__()
        self.dim, self.heads = dim, heads
        self.query, self.key = (Linear(dim, dim, xavier_gain=1, zero_bias=True) for _ in range(2))
        widths = [dim + heads, *(dim // 2 ** (index + 1) for index in range(len(in_channels) + 1))]
        self.stem, self.stem_norm = build_kaiming_convolution(widths[0], widths[0], 3), _build_norm(widths[0])
        self.blocks = nn.ModuleList(_build_block(*channels) for channels in pairwise(widths))
        self.adapters = nn.ModuleList(
            build_kaiming_convolution(a, b, 1) for a, b in zip(in_channels, widths[1:], strict=False)
        )
        self.output = build_kaiming_convolution(widths[-1], 1, 3)

    def forward(self, maps: Sequence[Tensor], projected: Features, encoded: Features) -> "AttentionFpnDecoder":
        """Computes the query-independent tensors once per image. `maps` lists the backbone maps, finest first."""
        keys = self.key(encoded.get_level(encoded.tokens, -1)).float().unflatten(-1, (self.heads, -1))
        padding = None if encoded.padding is None else encoded.get_level(encoded.padding, -1)
        neck_map = projected.get_level(projected.tokens, -1).permute(0, 3, 1, 2)
        stem_map = F.conv2d(neck_map, self.stem.weight[:, : self.dim], self.stem.bias, padding=1).float()
        lateral_maps = [adapter(x).float() for adapter, x in zip(self.adapters, reversed(maps), strict=True)]
        return AttentionFpnDecoder(self, keys, padding, stem_map, lateral_maps)


class AttentionFpnDecoder(NamedTuple):
    head: AttentionFpnHead
    keys: Tensor  # [B, h, w, H, D / H]
    padding: Tensor | None  # [B, h, w]
    stem_map: Tensor  # the neck output's contribution to the first convolution
    lateral_maps: list[Tensor]

    def compute_attention_maps(self, hidden: Tensor) -> Tensor:
        """Returns attention maps [B, M, H, h, w] for `hidden` [B, M, D], normalised by one softmax over all heads."""
        queries = self.head.query(hidden).unflatten(-1, (self.head.heads, -1))
        scores = torch.einsum("bmnd,bhwnd->bmnhw", queries * queries.shape[-1] ** -0.5, self.keys)
        if self.padding is not None:
            scores = scores.masked_fill(self.padding[:, None, None], -torch.inf)
        return scores.flatten(2).softmax(-1).reshape(scores.shape)

    def compute_logits(self, hidden: Tensor, boxes: Tensor) -> Tensor:
        head, (image_count, query_count) = self.head, hidden.shape[:2]

        def add_image_map(x: Tensor, image_map: Tensor) -> Tensor:
            """Adds `image_map` to `x` for every query of the corresponding image, in channels-last layout."""
            per_image = x.permute(0, 2, 3, 1).unflatten(0, (image_count, query_count))
            return (per_image + image_map.permute(0, 2, 3, 1)[:, None]).flatten(0, 1).permute(0, 3, 1, 2)

        attention = self.compute_attention_maps(hidden).flatten(0, 1).contiguous(memory_format=torch.channels_last)
        x = add_image_map(F.conv2d(attention, head.stem.weight[:, head.dim :], padding=1), self.stem_map)
        first_block, *blocks = head.blocks
        x = first_block(head.stem_norm(x).relu_())
        for block, lateral_map in zip(blocks, self.lateral_maps, strict=True):
            x = block(add_image_map(F.interpolate(x, lateral_map.shape[2:]), lateral_map))
        return head.output(x)[:, 0].unflatten(0, (image_count, query_count))
