"""DETR's attention: positions are added to queries and keys, never to values."""

from torch import Tensor, nn

from ...ops.attention import compute_attention
from ..layers import Linear
from ..structures import Features, PairGate, Queries, QueryPosition
from .functional import build_key_mask, merge_heads, split_heads


class DenseAttention(nn.Module):
    def __init__(self, *, dim: int, heads: int, dropout: float = 0.0, xavier: bool = True) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        stacked_gain = (2 / 4) ** 0.5  # Xavier gain for the three projections as one matrix
        self.query, self.key, self.value = (Linear(dim, dim, stacked_gain, zero_bias=True) for _ in range(3))
        self.output = Linear(dim, dim, xavier_gain=xavier, zero_bias=True)

    def compute_head_outputs(
        self, query: Tensor, key: Tensor, value: Tensor, blocked: Tensor | None, gate: PairGate | None = None
    ) -> Tensor:
        q, k, v = (split_heads(x, self.heads) for x in (self.query(query), self.key(key), self.value(value)))
        return compute_attention(q, k, v, blocked, self.dropout * self.training, gate)


class DenseEncoderAttention(DenseAttention):
    def forward(self, features: Features) -> Tensor:
        with_position = features.tokens + features.position
        return self.output(
            merge_heads(
                self.compute_head_outputs(
                    with_position, with_position, features.tokens, build_key_mask(features.padding)
                )
            )
        )


class DenseSelfAttention(DenseAttention):
    def forward(
        self, content: Tensor, position: QueryPosition, blocked: Tensor | None, gate: PairGate | None
    ) -> Tensor:
        with_position = content + position.embedding
        return self.output(merge_heads(self.compute_head_outputs(with_position, with_position, content, blocked, gate)))


class DenseCrossAttention(DenseAttention):
    def forward(self, queries: Queries, position: QueryPosition, features: Features, gate: Tensor | None) -> Tensor:
        query, key = queries.content + position.embedding, features.tokens + features.position
        attended = self.compute_head_outputs(query, key, features.tokens, build_key_mask(features.padding))
        return self.output(merge_heads(attended, gate))
