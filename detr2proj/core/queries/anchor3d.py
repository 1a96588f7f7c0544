"""PETR's queries: learned 3D anchor points, as fractions of the detection range."""

import torch
from torch import nn

from ..layers import MLP
from ..position import encode_sine_yx
from ..structures import Features, Queries


class Anchor3dQueries(nn.Module):
    needs = frozenset({"cameras"})
    provides = frozenset({"embedding", "reference_3d"})

    def __init__(self, *, dim: int, num_queries: int, num_extra: int = 0) -> None:
        super().__init__()
        self.dim, self.num_queries = dim, num_queries
        self.anchors = nn.Parameter(torch.rand(num_queries + num_extra, 3))
        self.embed = MLP(3 * dim // 2, dim, dim)

    def forward(self, features: Features, count: int) -> tuple[Queries, None]:
        anchors, batch = self.anchors[:count], features.tokens.shape[0]
        embedding = self.embed(encode_sine_yx(anchors, self.dim // 2)).float().expand(batch, -1, -1)
        return Queries(torch.zeros_like(embedding), embedding, anchors.expand(batch, -1, -1)), None
