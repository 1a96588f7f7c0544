"""Image-independent learned queries: DETR's and, with reference points, Conditional and Deformable DETR's."""

import torch
from torch import nn

from ..layers import MLP, call_in_float32, create_embedding_table
from ..structures import Features, Queries


class LearnedQueries(nn.Module):
    """A table of embeddings. With `point_layers`, an MLP turns each one into a reference point."""

    def __init__(
        self, *, dim: int, num_queries: int, num_extra: int = 0, learn_content: bool, point_layers: int = 0
    ) -> None:
        super().__init__()
        self.num_queries = num_queries
        self.embedding = create_embedding_table(num_queries + num_extra, dim)
        self.content = create_embedding_table(num_queries + num_extra, dim) if learn_content else None
        self.point = MLP(*[dim] * point_layers, 2, xavier=True) if point_layers else None
        if self.point is not None:
            nn.init.zeros_(self.point.last.bias)
        self.provides = {"embedding", "reference"} if point_layers else {"embedding"}

    def forward(self, features: Features, count: int) -> tuple[Queries, None]:
        batch = features.tokens.shape[0]
        embedding = self.embedding[:count].expand(batch, -1, -1)
        content = torch.zeros_like(embedding) if self.content is None else self.content[:count]
        reference = None if self.point is None else call_in_float32(self.point, embedding).sigmoid()
        return Queries(content.expand(batch, -1, -1), embedding, reference), None
