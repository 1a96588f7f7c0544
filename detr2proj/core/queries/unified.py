"""Mask DINO's unified query selection: the decoder's heads score the tokens, and the top-k become the queries."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from ..boxes import compute_logit, convert_from_corners
from ..heads.unified import UnifiedHeads
from ..layers import Linear, call_in_float32, gather_rows
from ..structures import Features, Proposals, Queries
from .proposal import compute_prior_logits


def compute_mask_boxes(masks: Tensor) -> Tensor:
    """Returns the normalised (cx, cy, w, h) bounding boxes of boolean `masks` [..., h, w].

    Each box spans the first to the last foreground pixel index. An empty mask gives (1, 1, 0, 0).
    """
    lows, highs = [], []
    for is_occupied in (masks.any(-2), masks.any(-1)):
        positions = torch.arange(is_occupied.shape[-1], device=masks.device) / is_occupied.shape[-1]
        lows.append(torch.where(is_occupied, positions, 1).amin(-1))
        highs.append(torch.where(is_occupied, positions, 0).amax(-1).maximum(lows[-1]))
    return convert_from_corners(torch.stack([*lows, *highs], -1))


class UnifiedQueries(nn.Module):
    """Initialises the queries from the top-scoring encoder tokens.

    With `boxes_from_masks`, the references are the bounding boxes of the proposals' masks, clamped by `eps`.
    """

    provides = frozenset({"reference"})

    def __init__(self, *, dim: int, num_queries: int, boxes_from_masks: bool, eps: float, has_background: bool) -> None:
        super().__init__()
        self.has_background = has_background
        self.num_queries, self.boxes_from_masks, self.eps = num_queries, boxes_from_masks, eps
        self.needs = frozenset({"unified_heads", *["masks", "canvas_boxes"] * boxes_from_masks})
        self.project, self.project_norm = Linear(dim, dim), nn.LayerNorm(dim)

    def bind_heads(self, heads: UnifiedHeads) -> None:
        self._heads = (heads,)  # a tuple is not a submodule, so the state dict lists the heads only under the decoder

    def forward(self, features: Features, count: int) -> tuple[Queries, Proposals]:
        (heads,), (priors, invalid) = self._heads, compute_prior_logits(features, coarsest_smallest=True)
        tokens = self.project_norm(self.project(features.tokens * ~invalid).float())
        logits = call_in_float32(heads.classes[0], tokens.detach())
        scores = (logits.log_softmax(-1)[..., :-1] if self.has_background else logits).amax(-1)
        indices = scores.topk(min(count, scores.shape[1])).indices
        content, priors = gather_rows(tokens, indices), gather_rows(priors, indices)
        boxes = (call_in_float32(heads.boxes[0], content) + priors).sigmoid()
        predictions = replace(heads.predict_from_content(content, boxes), mask_decoder=features.mask_decoder)

        reference = boxes.detach()
        if self.boxes_from_masks:
            assert predictions.hidden is not None and features.mask_decoder is not None
            with torch.no_grad():
                masks = features.mask_decoder.compute_logits(predictions.hidden, reference) > 0
            reference = compute_logit(compute_mask_boxes(masks), self.eps).sigmoid()
        return Queries(content.detach(), reference=reference), Proposals("interm", predictions, class_agnostic=False)
