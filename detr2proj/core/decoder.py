"""The decoder loop."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor, nn

from .layers import AddNorm, FeedForward
from .regions import compile_region
from .structures import Features, Modulation, Predictions, Queries, QueryGroup, QueryPosition


class DecoderLayer(nn.Module):
    def __init__(
        self,
        *,
        self_attention: nn.Module,
        cross_attention: nn.Module,
        feed_forward: FeedForward,
        dim: int,
        dropout: float,
        cross_residual: type[AddNorm] = AddNorm,
    ) -> None:
        super().__init__()
        self.self_attention, self.self_attention_norm = self_attention, AddNorm(dim, dropout)
        self.cross_attention, self.cross_attention_norm = cross_attention, cross_residual(dim, dropout)
        self.feed_forward, self.feed_forward_norm = feed_forward, AddNorm(dim, dropout)

    @compile_region()
    def forward(self, queries: Queries, position: QueryPosition, features: Features, modulation: Modulation) -> Tensor:
        x, cross_gate = queries.content, modulation.cross_gate
        replica_position = replace(position, embedding=queries.fold_replicas(position.embedding))
        update = self.self_attention(queries.fold_replicas(x), replica_position, queries.blocked, modulation.self_gate)
        x = self.self_attention_norm(x, update.reshape_as(x))
        cross_gate = None if cross_gate is None else cross_gate.reshape(*x.shape[:2], -1)
        update = self.cross_attention(replace(queries, content=x), position, features, cross_gate)
        x = self.cross_attention_norm(x, update)
        return self.feed_forward_norm(x, self.feed_forward(x))


class NoPlugin(nn.Module):
    def forward(self, layer: int, previous: Predictions | None, groups: tuple[QueryGroup, ...]) -> Modulation:
        return Modulation()


class Decoder(nn.Module):
    """If `inference_depth` is not 0, evaluation mode runs only that many layers."""

    def __init__(
        self,
        *,
        layers: Sequence[DecoderLayer],
        position: nn.Module,
        heads: nn.Module,
        plugin: nn.Module,
        inference_depth: int = 0,
    ) -> None:
        super().__init__()
        self.layers, self.inference_depth = nn.ModuleList(layers), inference_depth
        self.position, self.heads, self.plugin = position, heads, plugin

    def forward(self, queries: Queries, features: Features) -> list[Predictions]:
        previous = None
        # Heads may also predict from the initial queries, which are then supervised like a layer's.
        compute_initial_predictions = getattr(self.heads, "compute_initial_predictions", None)
        outputs = [compute_initial_predictions(queries)] if compute_initial_predictions else []
        for index, layer in enumerate(self.layers):
            position = self.position(queries, features, index)
            modulation = self.plugin(index, previous, queries.groups)
            queries = replace(queries, content=layer(queries, position, features, modulation))
            previous, queries = self.heads(index, queries)
            if previous.preliminary is not None:
                outputs.append(previous.preliminary.map_tensors(queries.fold_replicas))
            previous = replace(previous, preliminary=None).map_tensors(queries.fold_replicas)
            outputs.append(previous)
            if not self.training and index + 1 == self.inference_depth:
                break
        return outputs
