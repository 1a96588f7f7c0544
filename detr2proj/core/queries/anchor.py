"""Anchor DETR's queries: every pattern at every anchor point."""

import math

import torch
from torch import Tensor, nn

from ..layers import MLP, create_embedding_table
from ..position import encode_sine_yx
from ..structures import Features, Queries


class AnchorQueries(nn.Module):
    """Query `num_anchors * j + i` is pattern j at anchor i. Extra queries cycle through the patterns."""

    provides = frozenset({"embedding", "reference"})
    anchors: Tensor
    anchor_indices: Tensor
    pattern_indices: Tensor

    def __init__(
        self, *, dim: int, num_anchors: int, num_patterns: int, num_extra: int = 0, grid: bool, embed: bool
    ) -> None:
        super().__init__()
        if grid:  # the square grid nearest in size
            side = round(math.sqrt(num_anchors))
            centres = (torch.arange(side) + 0.5) / side
            num_anchors = side * side
            self.register_buffer("anchors", torch.cartesian_prod(centres, centres), persistent=False)
        else:
            self.anchors = nn.Parameter(torch.rand(num_anchors, 2))
        self.dim, self.num_queries = dim, num_anchors * num_patterns
        self.patterns = create_embedding_table(num_patterns, dim)
        self.embed = MLP(dim, dim, dim) if embed else None
        self.extra_anchors = nn.Parameter(torch.rand(num_extra, 2)) if num_extra else None
        main, extra = torch.arange(self.num_queries), torch.arange(num_extra)
        self.register_buffer("anchor_indices", torch.cat([main % num_anchors, num_anchors + extra]), persistent=False)
        self.register_buffer(
            "pattern_indices", torch.cat([main // num_anchors, extra % num_patterns]), persistent=False
        )

    def forward(self, features: Features, count: int) -> tuple[Queries, None]:
        anchors = self.anchors if self.extra_anchors is None else torch.cat([self.anchors, self.extra_anchors])

        def gather_rows(rows: Tensor, index: Tensor) -> Tensor:
            return rows.index_select(0, index[:count]).expand(features.tokens.shape[0], -1, -1)

        embedding = None
        if self.embed is not None:
            embedding = gather_rows(self.embed(encode_sine_yx(anchors, self.dim // 2)), self.anchor_indices)
        return Queries(
            gather_rows(self.patterns, self.pattern_indices), embedding, gather_rows(anchors, self.anchor_indices)
        ), None
