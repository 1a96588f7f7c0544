"""Two-stage queries: every token proposes a box, and the top-scoring boxes become the references."""

from functools import partial

import torch
from torch import Tensor, nn

from ..heads.mlp import build_box_head, build_class_head
from ..layers import Linear, call_in_float32, create_embedding_table, gather_rows
from ..position import encode_sine
from ..structures import Features, Predictions, Proposals, Queries


def compute_priors(features: Features, coarsest_smallest: bool = False) -> tuple[Tensor, Tensor]:
    """Returns each token's prior box [B, S, 4], and a mask [B, S, 1] of invalid priors."""
    centres = features.centres
    exponents = range(len(features.shapes))[:: -1 if coarsest_smallest else 1]
    sides = [centres.new_full((h * w, 2), 0.05 * 2**n) for n, (h, w) in zip(exponents, features.shapes, strict=True)]
    priors = torch.cat([centres, torch.cat(sides).expand_as(centres)], -1)
    return priors, ((priors <= 0.01) | (priors >= 0.99)).any(-1, keepdim=True)  # padded centres lie beyond 1


def compute_prior_logits(features: Features, coarsest_smallest: bool = False) -> tuple[Tensor, Tensor]:
    """Returns `compute_priors` with the boxes in logit space."""
    priors, invalid = compute_priors(features, coarsest_smallest)
    return torch.log(priors / (1 - priors)).masked_fill(invalid, torch.inf), invalid


class ProposalQueries(nn.Module):
    """Initialises the queries from the top-scoring encoder proposals.

    class_agnostic: rank by channel 0 and supervise all tokens as "object" (Deformable DETR), instead of
        ranking by the best class and supervising the selected tokens with real labels (DINO).
    learn_content: mixed selection, where only positions come from the proposals.
    token_content: the content is the proposing token itself (RT-DETR), regardless of `learn_content`.
    embed: give each query a fixed embedding of its proposal.
    """

    provides = frozenset({"embedding", "reference"})

    def __init__(
        self,
        *,
        dim: int,
        num_channels: int,
        has_background: bool = False,
        num_queries: int,
        num_extra: int = 0,
        class_agnostic: bool,
        learn_content: bool,
        token_content: bool = False,
        embed: bool,
    ) -> None:
        super().__init__()
        self.dim, self.num_queries, self.class_agnostic = dim, num_queries, class_agnostic
        self.project, self.project_norm = Linear(dim, dim, xavier_gain=1), nn.LayerNorm(dim)
        self.has_background = has_background
        self.classes = build_class_head(dim, num_channels, use_prior_bias=not has_background)
        self.boxes = build_box_head(dim)
        self.token_content, learn_content = token_content, learn_content and not token_content
        # DINO's per-layer position embeddings are small, so the content gets a small (Xavier) initialisation.
        self.content = create_embedding_table(num_queries + num_extra, dim, xavier=not embed) if learn_content else None
        self.embed = None
        if embed or not (learn_content or token_content):
            self.embed = nn.Sequential(Linear(2 * dim, 2 * dim, xavier_gain=1), nn.LayerNorm(2 * dim))

    def forward(self, features: Features, count: int) -> tuple[Queries, Proposals]:
        priors, invalid = compute_prior_logits(features)
        tokens = self.project_norm(self.project(features.tokens * ~invalid).float())
        logits = self.classes(tokens).float()
        scores = logits.log_softmax(-1)[..., :-1] if self.has_background else logits
        scores = scores[..., 0] if self.class_agnostic else scores.amax(-1)
        top_indices = scores.topk(min(count, scores.shape[1])).indices  # a small image has fewer tokens than queries

        gather_top_rows = partial(gather_rows, indices=top_indices)

        if self.class_agnostic and self.training:  # only the loss needs the other tokens' boxes
            predictions = Predictions(logits, (self.boxes(tokens) + priors).sigmoid())
            reference = gather_top_rows(predictions.boxes).detach()
        else:
            predictions = Predictions(
                gather_top_rows(logits),
                (call_in_float32(self.boxes, gather_top_rows(tokens)) + gather_top_rows(priors)).sigmoid(),
            )
            reference = predictions.boxes.detach()

        embedding = None
        if self.embed is not None:
            embedding, content = self.embed(encode_sine(reference, self.dim // 2).flatten(-2)).chunk(2, -1)
        if self.token_content:
            content = gather_top_rows(tokens).detach()
        elif self.content is not None:
            content = self.content[: top_indices.shape[1]].expand(top_indices.shape[0], -1, -1)
        name = "enc" if self.class_agnostic else "interm"
        return Queries(content, embedding, reference), Proposals(name, predictions, self.class_agnostic)
