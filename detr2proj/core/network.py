"""The transformer shared by all DETR variants."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor, nn

from .decoder import Decoder
from .groups.attention_mask import build_attention_mask
from .groups.denoising import Denoising
from .groups.one_to_many import OneToMany
from .structures import Batch, Output, QueryGroup


class Transformer(nn.Module):
    def __init__(
        self,
        *,
        neck: nn.Module,
        encoder: nn.Module,
        query_init: nn.Module,
        decoder: Decoder,
        num_queries: int,
        denoising: Denoising | None = None,
        one_to_many: OneToMany | None = None,
        mask_head: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.neck, self.encoder, self.query_init, self.decoder = neck, encoder, query_init, decoder
        self.num_queries, self.denoising, self.one_to_many = num_queries, denoising, one_to_many
        self.mask_head = mask_head

    def forward(self, maps: Sequence[Tensor], batch: Batch, mask_maps: Sequence[Tensor] = ()) -> Output:
        """Returns every decoder layer's predictions. If `batch` has targets, appends the training-only query groups."""
        projected, targets = self.neck(maps, batch), batch.targets
        features = self.encoder(projected)
        mask_decoder = None if self.mask_head is None else self.mask_head(mask_maps, projected, features)
        del projected

        one_to_many = None if targets is None else self.one_to_many
        num_extra = 0 if one_to_many is None else one_to_many.num_queries
        queries, proposals = self.query_init(replace(features, mask_decoder=mask_decoder), self.num_queries + num_extra)
        total = queries.content.shape[1] // queries.replica_count  # a small image may have too few proposals
        groups = [QueryGroup("", slice(0, min(self.num_queries, total)))]
        if one_to_many is not None:
            groups.append(one_to_many.create_group(slice(groups[0].span.stop, total)))
        queries = replace(queries, groups=tuple(groups))
        if targets is not None and self.denoising is not None:
            queries = self.denoising(queries, targets)
        queries = replace(queries, blocked=build_attention_mask(queries.groups, features.tokens.device))

        layers = [replace(layer, mask_decoder=mask_decoder) for layer in self.decoder(queries, features)]
        return Output(layers, queries.groups, proposals)
