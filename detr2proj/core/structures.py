"""The records that parts exchange.

Tensors are batch first: B images, S tokens, Q queries, D channels, H heads, L levels, C classes,
K decoder layers, N target slots.
In a mask, True means excluded. Boxes are (cx, cy, w, h), as fractions of the unpadded image.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor

from ..ops.attention import PairGate as PairGate
from .layers import gather_rows


@dataclass(frozen=True)
class Axes:
    """One-dimensional position encodings, for attention that handles columns and rows separately."""

    encode: Callable[[Tensor], Tensor]  # coordinates [...] -> [..., D]
    columns: Tensor  # [B, width, D]
    rows: Tensor  # [B, height, D]


class MaskDecoder(Protocol):
    """A mask head's state for one batch: a named tuple whose tensors are batch first."""

    def compute_logits(self, hidden: Tensor, boxes: Tensor) -> Tensor:
        """Returns mask logits [B, M, h, w] over the padded input, for `hidden` [B, M, D] and `boxes` [B, M, 4]."""


@dataclass(frozen=True)
class Features:
    """Every level's map, flattened row by row, finest first."""

    tokens: Tensor  # [B, S, D]
    position: Tensor  # [B, S, D]
    padding: Tensor | None  # [B, S]; None when no image is padded
    shapes: tuple[tuple[int, int], ...]  # (height, width) as Python integers, to avoid device synchronisation
    extents: Tensor  # [L, 2], each map's (width, height)
    valid_ratios: Tensor  # [B, L, 2], the unpadded fraction of each map in (x, y)
    centres: Tensor  # [B, S, 2], each token's (x, y) in its image
    axes: Axes | None = None
    mask_decoder: MaskDecoder | None = None  # set for the query initialiser, if the model has a mask head

    def get_level(self, values: Tensor, level: int) -> Tensor:
        """Returns the slice of `values` [B, S, ...] for `level`, reshaped to [B, height, width, ...]."""
        return values.split([height * width for height, width in self.shapes], 1)[level].unflatten(
            1, self.shapes[level]
        )


@dataclass(frozen=True)
class Assignment:
    """M (query, target slot) pairs per layer and image. Indices are in range even where `valid` is False."""

    query: Tensor  # [K, B, M], counted from the start of its group; K may be 1 for all layers
    target: Tensor  # [B, M]
    valid: Tensor  # [K, B, M]
    active: Tensor | None = None  # see `ClassTargets.active`
    is_fixed: bool = False  # given by the query group, as in denoising, instead of by the matcher
    main_matched_fraction: Tensor | None = None  # the main group's fraction of assigned queries, if pairs are pooled

    def select_last_layers(self, count: int) -> "Assignment":
        return replace(self, query=self.query[-count:], valid=self.valid[-count:])

    def gather_queries(self, values: Tensor) -> Tensor:
        """Gathers the assigned queries' rows [K, B, M, ...] from `values` [K, B, Q, ...]."""
        if not values.shape[2]:  # the one-to-many group may be empty for a small image
            values = torch.cat([values, values.new_zeros(*values.shape[:2], 1, *values.shape[3:])], 2)
        return gather_rows(values, self.query.expand(len(values), -1, -1))

    def gather_targets(self, values: Tensor) -> Tensor:
        """Gathers the assigned targets' rows [B, M, ...] from `values` [B, N, ...]."""
        return gather_rows(values, self.target)

    def scatter_to_queries(self, values: Tensor, logits: Tensor, default: int) -> Tensor:
        """Scatters `values` [K, B, M] or [B, M] to the shape [K, B, Q] of `logits`; other queries get `default`."""
        layer_count, image_count, query_count = logits.shape[:3]
        query = torch.where(self.valid, self.query, query_count).expand(layer_count, -1, -1)
        # the extra column collects invalid pairs
        per_query = values.new_full((layer_count, image_count, query_count + 1), default)
        return per_query.scatter(2, query, values.expand_as(query))[..., :query_count]

    def sum_pairs(self, values: Tensor) -> Tensor:
        """Returns the sum [K] of `values` [K, B, M] over the valid pairs."""
        return torch.where(self.valid, values, 0).sum((1, 2))


@dataclass(frozen=True)
class ClassTargets:
    """The classification target of every query of a group."""

    labels: Tensor  # [K, B, Q], channels of the class head; -1 is "no object"
    iou: Tensor | None = None  # [K, B, Q] with the assigned object, detached, or 0; None for denoising by default
    active: Tensor | None = None  # [Q]; inactive queries have no loss. None means that all are active


@dataclass(frozen=True)
class QueryGroup:
    """A contiguous range of queries with the same supervision."""

    name: str  # the suffix of the group's loss names
    span: slice
    repeats: int | Tensor = 1  # the number of queries that are assigned to each object
    assignment: Assignment | None = None  # None: computed by Hungarian matching
    attends_to_main: bool = False
    block_index: Tensor | None = None  # [Q]; queries of different blocks cannot attend to each other
    weight: float = 1.0


@dataclass(frozen=True)
class Queries:
    content: Tensor  # [B, Q, D]
    embedding: Tensor | None = None  # [B, Q, D], a position that stays fixed through the decoder
    reference: Tensor | None = None  # [B, Q, 2] points or [B, Q, 4] boxes
    live_reference: Tensor | None = None  # `reference` with its gradient, for DINO's "look forward twice"
    groups: tuple[QueryGroup, ...] = ()  # the main group comes first
    blocked: Tensor | None = None  # [Q, Q], True where the row's query may not attend to the column's query
    # Group DETR: axis Q consists of this many independent replicas of the main group, and there is no other group.
    replica_count: int = 1
    head_state: tuple[Tensor, ...] = ()  # tensors that one layer's heads pass to the next layer's

    def fold_replicas(self, values: Tensor) -> Tensor:
        """Reshapes `values` from [B, replicas * Q, ...] to [B * replicas, Q, ...]."""
        return values if self.replica_count == 1 else values.unflatten(1, (self.replica_count, -1)).flatten(0, 1)


@dataclass(frozen=True)
class QueryPosition:
    embedding: Tensor  # [B, Q, D]
    spatial: Tensor | None = None  # [B, Q, D], Conditional DETR's spatial query


@dataclass(frozen=True)
class Modulation:
    """The attention gates that a decoder plug-in returns for one layer."""

    self_gate: PairGate | None = None
    cross_gate: Tensor | None = None  # [B, Q, H], multiplies each head's output


@dataclass(frozen=True)
class Predictions:
    """Heads may return a subclass with additional [B, Q, ...] tensors, which are passed to the loss terms."""

    logits: Tensor  # [B, Q, C]
    boxes: Tensor  # [B, Q, 4]
    hidden: Tensor | None = field(default=None, kw_only=True)  # [B, Q, D], the input of `mask_decoder`
    mask_decoder: MaskDecoder | None = field(default=None, kw_only=True)
    preliminary: "Predictions | None" = field(default=None, kw_only=True)  # is supervised as a preceding layer

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> Self:
        changes: dict[str, Any] = {
            name: function(value) for name, value in vars(self).items() if torch.is_tensor(value)
        }
        return replace(self, **changes)

    def slice_queries(self, span: slice) -> Self:
        return self.map_tensors(lambda tensor: tensor[:, span])

    @staticmethod
    def stack_layers(layers: Sequence["Predictions"]) -> "Predictions":
        """Adds a leading axis K to every tensor."""
        names = [name for name, value in vars(layers[0]).items() if torch.is_tensor(value)]
        stacked: dict[str, Any] = {name: torch.stack([getattr(layer, name) for layer in layers]) for name in names}
        return replace(layers[0], **stacked)


@dataclass(frozen=True)
class Proposals:
    """The encoder's predictions, for variants that supervise them."""

    name: str  # the suffix of the proposals' loss names
    predictions: Predictions
    class_agnostic: bool  # every object counts as class 0


@dataclass(frozen=True)
class Output:
    layers: list[Predictions]  # with replicas of the queries, each replica is a row of the batch axis
    groups: tuple[QueryGroup, ...]
    proposals: Proposals | None = None


# The model's inputs are named tuples, so that PyTorch's utilities can pin, copy and traverse them.
class Targets(NamedTuple):
    """Each image's objects, in the first `counts` of N slots. Unused slots hold any valid label and finite box."""

    labels: Tensor  # [B, N]: class indices in a `Batch`, and channels of the class head inside the model
    boxes: Tensor  # [B, N, 4]
    counts: Tensor  # [B]
    masks: Tensor | None = None  # [B, N, height, width], boolean, over the padded input

    @property
    def valid(self) -> Tensor:
        """Returns a mask [B, N] that is True for the slots that contain an object."""
        return torch.arange(self.labels.shape[1], device=self.counts.device) < self.counts[:, None]


class Batch(NamedTuple):
    images: Tensor  # [B, 3, height, width], with values from 0 to 255
    sizes: Tensor | None = None  # [B, 2], each image's unpadded (height, width); None if no image is padded
    targets: Targets | None = None
    file_names: tuple[str, ...] = ()
    # [B, V, 4, 4], from (u * depth, v * depth, depth, 1) to the lidar frame. `images` then has B * V rows.
    image_to_lidar: Tensor | None = None

    @property
    def padding(self) -> Tensor | None:
        """Returns a mask [B, height, width] that is True at padded pixels, or None if no image is padded."""
        if self.sizes is None:
            return None
        height, width = self.images.shape[2:]
        rows = torch.arange(height, device=self.sizes.device) >= self.sizes[:, :1]
        columns = torch.arange(width, device=self.sizes.device) >= self.sizes[:, 1:]
        return rows[:, :, None] | columns[:, None]
