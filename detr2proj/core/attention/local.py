"""Dense cross-attention with a Gaussian prior around each query's reference point, which learns in short runs."""

import math
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...ops.attention import compute_attention
from ..layers import Linear
from ..structures import Features, Queries, QueryPosition
from .dense import DenseAttention
from .functional import build_key_mask, merge_heads, split_heads

_MIN_RADIUS, _MAX_RADIUS = 0.04, 0.2  # the heads' initial standard deviations, in the units of `Features.centres`
_OFFSET_SCALE = 10


class LocalCrossAttention(DenseAttention):
    """Each head adds -|centre - reference|^2 / (2 radius^2) to its logits, and also reports its mean offset.

    Both are extra channels of the queries, keys and values, so fused attention still applies.
    """

    needs = frozenset({"token_centres", "any_reference"})

    def __init__(self, *, dim: int, heads: int, dropout: float = 0.0, xavier: bool = True) -> None:
        super().__init__(dim=dim, heads=heads, dropout=dropout, xavier=xavier)
        self.log_radii = nn.Parameter(torch.linspace(math.log(_MIN_RADIUS), math.log(_MAX_RADIUS), heads))
        self.offset_output = Linear(2 * heads, dim, xavier_gain=1, zero_bias=True)

    def forward(self, queries: Queries, position: QueryPosition, features: Features, gate: Tensor | None) -> Tensor:
        assert queries.reference is not None
        inputs = queries.content + position.embedding, features.tokens + features.position, features.tokens
        query, key, value = (
            split_heads(layer(x).float(), self.heads)
            for layer, x in zip((self.query, self.key, self.value), inputs, strict=True)
        )
        reference, centres = (
            (points[:, None, :, :2] - 0.5).expand(-1, self.heads, -1, -1)
            for points in (queries.reference, features.centres)
        )
        # The squared distance, without the query's constant term, is a dot product of four channels.
        key_points = F.pad(torch.cat([centres, centres.square().sum(-1, keepdim=True)], -1), (0, 1))
        query_points = F.pad(F.pad(reference, (0, 1), value=-0.5), (0, 1)) * (-2 * self.log_radii[:, None, None]).exp()
        query = torch.cat([query, query_points * math.sqrt(query.shape[-1] + 4)], -1)
        key, value = (torch.cat([x, key_points], -1) for x in (key, value))
        with torch.autocast(query.device.type, enabled=False) if not query.is_meta else nullcontext():
            output = compute_attention(
                query, key, value, build_key_mask(features.padding), self.dropout * self.training
            )
        offsets = _OFFSET_SCALE * (output[..., -4:-2] - reference)
        return self.output(merge_heads(output[..., :-4], gate)) + self.offset_output(merge_heads(offsets, gate))
