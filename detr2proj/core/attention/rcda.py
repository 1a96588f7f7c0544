"""Anchor DETR's row-column decoupled attention: a weight per column times a weight per row."""

import torch
from torch import Tensor, nn

from ...ops.dropout import apply_dropout
from ..layers import Linear
from ..structures import Features, Queries, QueryPosition
from .functional import merge_heads, split_heads


def get_grid_shape(features: Features) -> tuple[int, int]:
    """Returns `features.shapes[0]` from tensor shapes, so that the sizes stay symbolic in compiled code."""
    assert features.axes is not None
    return features.axes.rows.shape[1], features.axes.columns.shape[1]


class RowColumnAttention(nn.Module):
    needs = frozenset({"axes", "single_level"})

    def __init__(self, *, dim: int, heads: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        stacked_gain = (2 / 6) ** 0.5  # Xavier gain for the five projections as one matrix
        self.column_query, self.row_query, self.column_key, self.row_key, self.value = (
            Linear(dim, dim, stacked_gain, zero_bias=True) for _ in range(5)
        )
        self.output = Linear(dim, dim, zero_bias=True)

    def _compute_axis_weights(self, query: Tensor, key: Tensor, padding: Tensor | None) -> Tensor:
        query, key = split_heads(query, self.heads), split_heads(key, self.heads)
        scores = query @ (key * key.shape[-1] ** -0.5).transpose(2, 3)
        if padding is not None:
            scores = scores.masked_fill(padding[:, None, None], -torch.inf)
        return apply_dropout(scores.softmax(-1), self.dropout * self.training)

    def compute_weights(self, x_queries: Tensor, y_queries: Tensor, features: Features) -> tuple[Tensor, Tensor]:
        """Returns attention weights over columns [B, H, Q, w] and rows [B, H, Q, h].

        `x_queries` and `y_queries` include the x and y position encodings, respectively.
        """
        assert features.axes is not None
        grid = features.tokens.unflatten(1, get_grid_shape(features))
        padded_columns = padded_rows = None
        if features.padding is not None:
            padding = features.padding.unflatten(1, get_grid_shape(features))
            padded_columns, padded_rows = padding[:, 0], padding[:, :, 0]
        # As in the official code, the means include padded cells.
        column_keys = self.column_key(grid.mean(1) + features.axes.columns)
        row_keys = self.row_key(grid.mean(2) + features.axes.rows)
        return (
            self._compute_axis_weights(self.column_query(x_queries), column_keys, padded_columns),
            self._compute_axis_weights(self.row_query(y_queries), row_keys, padded_rows),
        )

    def aggregate_values(
        self, x_queries: Tensor, y_queries: Tensor, features: Features, gate: Tensor | None = None
    ) -> Tensor:
        columns, rows = self.compute_weights(x_queries, y_queries, features)
        height, width = get_grid_shape(features)
        value = split_heads(self.value(features.tokens), self.heads).unflatten(2, (height, width))
        # Reduces one axis at a time, the longer axis first, so the [Q, h, w] weight map is never materialised.
        first, second, value = (rows, columns, value) if height > width else (columns, rows, value.transpose(2, 3))
        partial = (first @ value.flatten(3)).unflatten(-1, value.shape[3:])  # [B, H, Q, shorter, D / H]
        return self.output(merge_heads((second[..., None, :] @ partial)[..., 0, :], gate))


class RowColumnEncoderAttention(RowColumnAttention):
    def forward(self, features: Features) -> Tensor:
        assert features.axes is not None
        grid = features.tokens.unflatten(1, get_grid_shape(features))
        x_queries, y_queries = grid + features.axes.columns[:, None], grid + features.axes.rows[:, :, None]
        return self.aggregate_values(x_queries.flatten(1, 2), y_queries.flatten(1, 2), features)


class RowColumnCrossAttention(RowColumnAttention):
    needs = RowColumnAttention.needs | {"reference"}

    def encode_query_positions(self, queries: Queries, features: Features) -> tuple[Tensor, Tensor]:
        assert features.axes is not None and queries.reference is not None
        x_queries, y_queries = (queries.content + features.axes.encode(queries.reference[..., axis]) for axis in (0, 1))
        return x_queries, y_queries

    def forward(self, queries: Queries, position: QueryPosition, features: Features, gate: Tensor | None) -> Tensor:
        return self.aggregate_values(*self.encode_query_positions(queries, features), features, gate)
