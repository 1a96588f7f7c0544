"""Position encodings of tokens and queries."""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn

from .layers import MLP, call_in_float32
from .regions import compile_region
from .structures import Axes, Features, Queries, QueryPosition


def encode_sine(coordinates: Tensor, dim: int, temperature: float = 10000) -> Tensor:
    """Encodes `coordinates` [...] as [..., dim]: interleaved sines and cosines at decreasing frequencies."""
    periods = temperature ** (torch.arange(0, dim, 2, device=coordinates.device, dtype=torch.float32) / dim)
    angles = (coordinates * (2 * math.pi))[..., None] / periods
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(-2)


def encode_sine_yx(reference: Tensor, dim: int) -> Tensor:
    """Returns the sine encoding of (y, x) or (y, x, w, h), with `dim` channels for each."""
    return encode_sine(torch.cat([reference[..., :2].flip(-1), reference[..., 2:]], -1), dim).flatten(-2)


class ImagePosition(nn.Module):
    """The sine encoding of each cell's (y, x) within the unpadded part of its map."""

    def __init__(self, dim: int, offset: float = 0.0, temperature: float = 10000) -> None:
        super().__init__()
        self.dim, self.offset, self.temperature = dim, offset, temperature

    def forward(self, maps: Tensor, padding: Tensor | None) -> Tensor:
        """Returns the position encoding [B, h * w, D] for `maps` [B, D, h, w] and `padding` [B, h, w]."""
        batch, _, height, width = maps.shape
        encodings = []
        for axis, line_shape in ((1, (1, height, 1)), (2, (1, 1, width))):  # without padding, one line is broadcast
            valid = maps.new_ones(line_shape, dtype=torch.bool) if padding is None else ~padding
            count = valid.cumsum(axis, dtype=torch.float32)
            fraction = (count - self.offset) / (count.narrow(axis, -1, 1) + 1e-6)
            encodings.append(encode_sine(fraction, self.dim // 2, self.temperature).expand(-1, height, width, -1))
        return torch.cat(encodings, -1).flatten(1, 2).expand(batch, -1, -1)


class AxisPosition(nn.Module):
    """Anchor DETR's learned encoding of one coordinate, shared by all row-column attention."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.dim = dim
        self.mlp = MLP(dim, dim, dim)

    def encode(self, coordinates: Tensor) -> Tensor:
        return self.mlp(encode_sine(coordinates, self.dim))

    def forward(self, valid: Tensor) -> Axes:
        """Returns the column and row encodings. `valid` [B, h, w] is True at unpadded cells."""
        counts = (line.cumsum(1) for line in (valid[:, 0], valid[:, :, 0]))
        return Axes(self.encode, *(self.encode((count - 0.5) / count[:, -1:]) for count in counts))


class FixedPosition(nn.Module):
    """Uses the initial query embedding in every layer."""

    needs = frozenset({"embedding"})

    def forward(self, queries: Queries, features: Features, layer: int) -> QueryPosition:
        assert queries.embedding is not None
        return QueryPosition(queries.embedding)


class BoxPosition(nn.Module):
    """DINO: each layer encodes the query's current box."""

    needs = frozenset({"reference"})
    provides = frozenset({"position_from_reference"})

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.dim = dim
        self.mlp = MLP(2 * dim, dim, dim, xavier=True)

    def forward(self, queries: Queries, features: Features, layer: int) -> QueryPosition:
        assert queries.reference is not None
        return QueryPosition(self._embed_boxes(queries.reference, features.valid_ratios))

    @compile_region()
    def _embed_boxes(self, reference: Tensor, valid_ratios: Tensor) -> Tensor:
        first_level_boxes = _pad_to_boxes(reference) * valid_ratios[:, :1].repeat(1, 1, 2)
        return self.mlp(encode_sine_yx(first_level_boxes, self.dim // 2))


class CoordinatePosition(nn.Module):
    """RT-DETR: an MLP of the current box's raw coordinates. D-FINE clamps the result to `[-limit, limit]`."""

    needs = frozenset({"reference"})
    provides = frozenset({"position_from_reference"})

    def __init__(self, dim: int, limit: float = math.inf) -> None:
        super().__init__()
        self.mlp, self.limit = MLP(4, 2 * dim, dim, xavier=True), limit

    def forward(self, queries: Queries, features: Features, layer: int) -> QueryPosition:
        assert queries.reference is not None
        embedding = call_in_float32(self.mlp, _pad_to_boxes(queries.reference))
        return QueryPosition(embedding if self.limit == math.inf else embedding.clamp(-self.limit, self.limit))


def _pad_to_boxes(reference: Tensor) -> Tensor:
    """Converts reference points to boxes of size 0."""
    return nn.functional.pad(reference, (0, 4 - reference.shape[-1]))


class WithSpatialQuery(nn.Module):
    """Conditional DETR: adds the reference's sine encoding, scaled by the content, to another position."""

    def __init__(self, base: nn.Module, dim: int) -> None:
        super().__init__()
        self.base, self.dim = base, dim
        self.scale = MLP(dim, dim, dim, xavier=True)

    def forward(self, queries: Queries, features: Features, layer: int) -> QueryPosition:
        assert queries.reference is not None
        spatial = encode_sine_yx(queries.reference[..., :2], self.dim // 2)
        if layer > 0:
            spatial = spatial * self.scale(queries.content)
        return replace(self.base(queries, features, layer), spatial=spatial)
