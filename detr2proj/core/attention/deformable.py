"""Deformable DETR's attention: each head samples a few points around the reference, on every level."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from ...ops.chunking import apply_in_chunks
from ...ops.deformable import sample_deformable
from ..layers import Linear
from ..structures import Features, Queries, QueryPosition
from .functional import merge_heads


class DeformableAttention(nn.Module):
    """`points` is the number of points per head on every level, or on each level.

    If `project` is False, there is no value or output projection, as in D-FINE.
    """

    slot_points: Tensor
    slot_scales: Tensor

    def __init__(self, *, dim: int, heads: int, levels: int, points: int | Sequence[int], project: bool = True) -> None:
        super().__init__()
        counts = [points] * levels if isinstance(points, int) else list(points)
        self.heads, self.levels, self.points = heads, levels, max(counts)
        self.offsets = Linear(dim, heads * sum(counts) * 2)
        self.weights = Linear(dim, heads * sum(counts), zero_bias=True)
        self.value, self.output = (
            Linear(dim, dim, xavier_gain=1, zero_bias=True) if project else nn.Identity() for _ in range(2)
        )

        # Initially each head samples along one direction, at distances of 1, 2, ... cells, with equal weights.
        angles = torch.arange(heads) * (2 * math.pi / heads)
        directions = torch.stack([angles.cos(), angles.sin()], -1)
        directions = directions / directions.abs().amax(-1, keepdim=True)
        distances = torch.cat([torch.arange(1, count + 1) for count in counts])
        self.offsets.bias.data.copy_((directions[:, None] * distances[:, None]).flatten())
        nn.init.zeros_(self.offsets.weight)
        nn.init.zeros_(self.weights.weight)

        # The kernels have `self.points` slots on every level. An unused slot has a scale and a weight of 0.
        self.has_unused_slots = min(counts) < self.points
        slots = [(level, slot, count) for level, count in enumerate(counts) for slot in range(self.points)]
        indices = [sum(counts[:level]) + min(slot, count - 1) for level, slot, count in slots]
        scales = [self.points / count * (slot < count) for _, slot, count in slots]
        self.register_buffer("slot_points", torch.tensor(indices), persistent=False)
        self.register_buffer("slot_scales", torch.tensor(scales), persistent=False)

    def _predict_slots(self, query: Tensor) -> tuple[Tensor, Tensor]:
        """Returns offsets [B, Q, H, L * P * 2] and the logits [B, Q, H, L * P] of the weights."""
        offsets, logits = (
            layer(query).float().unflatten(-1, (self.heads, -1)) for layer in (self.offsets, self.weights)
        )
        if not self.has_unused_slots:
            return offsets, logits
        offsets = offsets.unflatten(-1, (-1, 2)).index_select(-2, self.slot_points) * self.slot_scales[:, None]
        return offsets.flatten(-2), logits.index_select(-1, self.slot_points).masked_fill(
            self.slot_scales == 0, -torch.inf
        )

    def compute_sampling_locations(self, query: Tensor, reference: Tensor, features: Features) -> tuple[Tensor, Tensor]:
        """Returns locations [B, Q, H, L, P, 2], as fractions of the padded maps, and weights [B, Q, H, L, P]."""
        valid_ratios = features.valid_ratios[:, None]  # [B, 1, L, 2]
        centre = reference[:, :, None, :2] * valid_ratios
        if reference.shape[-1] == 2:
            offset_scale = 1 / features.extents[None, None]  # one cell
        else:
            offset_scale = reference[:, :, None, 2:] * valid_ratios / (2 * self.points)
        # Repeated per point, so that the innermost axis is long enough to vectorise.
        centre, offset_scale = (x.repeat(1, 1, 1, self.points).flatten(2)[:, :, None] for x in (centre, offset_scale))
        offsets, logits = self._predict_slots(query)
        weights, samples = logits.softmax(-1), (self.levels, self.points)
        return torch.addcmul(centre, offsets, offset_scale).unflatten(-1, (*samples, 2)), weights.unflatten(-1, samples)

    def project_values(self, features: Features) -> Tensor:
        """Returns the value projection [B, S, H, D / H] of `features.tokens`, with zeros at padded tokens."""
        value = self.value(features.tokens)
        if features.padding is not None:
            value = value * ~features.padding[..., None]
        return value.unflatten(-1, (self.heads, -1))

    def sample_values(
        self,
        value: Tensor,
        features: Features,
        x: Tensor,
        position: Tensor,
        reference: Tensor,
        gate: Tensor | None = None,
    ) -> Tensor:
        locations, weights = self.compute_sampling_locations(x + position, reference, features)
        sampled = sample_deformable(value, features.shapes, locations, weights, features.extents)
        return self.output(merge_heads(sampled.transpose(1, 2), gate))


class DeformableEncoderAttention(DeformableAttention):
    def forward(self, features: Features) -> Tensor:
        sample = partial(self.sample_values, self.project_values(features), features)
        rows = (features.tokens, features.position, features.centres)
        # No chunking in training: each chunk would allocate a gradient as large as the whole value tensor.
        return sample(*rows) if torch.is_grad_enabled() else apply_in_chunks(sample, *rows)


class DeformableCrossAttention(DeformableAttention):
    needs = frozenset({"reference"})

    def forward(self, queries: Queries, position: QueryPosition, features: Features, gate: Tensor | None) -> Tensor:
        assert queries.reference is not None
        return self.sample_values(
            self.project_values(features), features, queries.content, position.embedding, queries.reference, gate
        )
