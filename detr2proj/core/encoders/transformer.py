"""The encoder loop."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from ...ops.chunking import apply_in_chunks
from ..layers import AddNorm, FeedForward, Linear
from ..regions import compile_region
from ..structures import Features


class EncoderLayer(nn.Module):
    def __init__(self, *, attention: nn.Module, feed_forward: FeedForward, dim: int, dropout: float) -> None:
        super().__init__()
        self.attention, self.attention_norm = attention, AddNorm(dim, dropout)
        self.feed_forward, self.feed_forward_norm = feed_forward, AddNorm(dim, dropout)

    @compile_region()
    def forward(self, features: Features) -> Tensor:
        return apply_in_chunks(self._apply_feed_forward, features.tokens, self.attention(features))

    def _apply_feed_forward(self, x: Tensor, update: Tensor) -> Tensor:
        x = self.attention_norm(x, update)
        return self.feed_forward_norm(x, self.feed_forward(x))


class Encoder(nn.Module):
    """With `fuse_memory` (Stable-DINO), the memory is a projection of the input and every layer's output."""

    def __init__(self, *, layers: Sequence[EncoderLayer], dim: int, fuse_memory: bool = False) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.fusion = None
        if fuse_memory:
            self.fusion = nn.Sequential(Linear((len(layers) + 1) * dim, dim, xavier_gain=1), nn.LayerNorm(dim))

    def forward(self, features: Features) -> Features:
        layer_inputs = []
        for layer in self.layers:
            if self.fusion is not None:
                layer_inputs.append(features.tokens)
            features = replace(features, tokens=layer(features))
        if self.fusion is None:
            return features
        return replace(features, tokens=self.fusion(torch.cat([*layer_inputs, features.tokens], -1)))
