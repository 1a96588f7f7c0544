"""Conditional DETR's attention, which projects content and position separately."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...ops.attention import compute_attention
from ..layers import Linear
from ..structures import Features, PairGate, Queries, QueryPosition
from .functional import build_key_mask, merge_heads, split_heads


class _SplitProjections(nn.Module):
    def __init__(self, *, dim: int, heads: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.query_content, self.key_content, self.key_position, self.value = (
            Linear(dim, dim, xavier_gain=1) for _ in range(4)
        )
        self.output = Linear(dim, dim, xavier_gain=1, zero_bias=True)


class ConditionalSelfAttention(_SplitProjections):
    def __init__(self, *, dim: int, heads: int, dropout: float = 0.0) -> None:
        super().__init__(dim=dim, heads=heads, dropout=dropout)
        self.query_position = Linear(dim, dim, xavier_gain=1)

    def forward(
        self, content: Tensor, position: QueryPosition, blocked: Tensor | None, gate: PairGate | None
    ) -> Tensor:
        query = self.query_content(content) + self.query_position(position.embedding)
        key = self.key_content(content) + self.key_position(position.embedding)
        q, k, v = (split_heads(x, self.heads) for x in (query, key, self.value(content)))
        return self.output(merge_heads(compute_attention(q, k, v, blocked, self.dropout * self.training, gate)))


class ConditionalCrossAttention(_SplitProjections):
    """Each head's score is the sum of a content-content and a spatial query-token position dot product."""

    needs = frozenset({"reference", "spatial_query"})

    def __init__(self, *, dim: int, heads: int, dropout: float = 0.0, first_layer: bool) -> None:
        super().__init__(dim=dim, heads=heads, dropout=dropout)
        self.query_spatial = Linear(dim, dim, xavier_gain=1)
        # The first layer's content is uninformative, so that layer also adds positions to the content terms.
        self.query_position = Linear(dim, dim, xavier_gain=1) if first_layer else None

    def project_queries_and_keys(
        self, queries: Queries, position: QueryPosition, features: Features
    ) -> tuple[Tensor, Tensor]:
        """Returns queries and keys [B, H, N, 2 D / H]. Each head has content channels, then spatial channels."""
        query, key = self.query_content(queries.content), self.key_content(features.tokens)
        spatial_query, spatial_key = (
            self.query_spatial(position.spatial),
            self.key_position(features.position),
        )
        if self.query_position is not None:
            query, key = query + self.query_position(position.embedding), key + spatial_key
        q, k = (
            torch.cat([split_heads(x, self.heads) for x in pair], -1)
            for pair in ((query, spatial_query), (key, spatial_key))
        )
        return q, k

    def forward(self, queries: Queries, position: QueryPosition, features: Features, gate: Tensor | None) -> Tensor:
        q, k = self.project_queries_and_keys(queries, position, features)
        v = split_heads(self.value(features.tokens), self.heads)
        width = v.shape[-1]  # fused kernels require equal value and key widths
        attended = compute_attention(
            q, k, F.pad(v, (0, width)), build_key_mask(features.padding), self.dropout * self.training
        )
        return self.output(merge_heads(attended[..., :width], gate))
