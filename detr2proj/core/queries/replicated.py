"""RF-DETR's queries: learned content and box offsets on the top proposals, with Group DETR's replicas in training."""

import torch
from torch import Tensor, nn

from ..boxes import RelativeBoxCoder
from ..heads.mlp import build_box_head, build_class_head
from ..layers import Linear, call_in_float32, create_embedding_table, gather_rows
from ..structures import Features, Predictions, Proposals, Queries
from .proposal import compute_priors

_BOX_CODER = RelativeBoxCoder()


class QueryReplica(nn.Module):
    def __init__(self, dim: int, num_channels: int, num_queries: int) -> None:
        super().__init__()
        self.project, self.project_norm = Linear(dim, dim, xavier_gain=1), nn.LayerNorm(dim)
        self.classes, self.boxes = build_class_head(dim, num_channels), build_box_head(dim)
        self.content, self.deltas = create_embedding_table(num_queries, dim), nn.Parameter(torch.zeros(num_queries, 4))

    def forward(self, tokens: Tensor, priors: Tensor, count: int) -> tuple[Tensor, ...]:
        """Returns the content and reference of `count` queries, and the logits and boxes of their proposals."""
        tokens = self.project_norm(self.project(tokens).float())
        logits = self.classes(tokens).float()
        indices = logits.amax(-1).topk(count).indices
        deltas = call_in_float32(self.boxes, gather_rows(tokens, indices))
        boxes = _BOX_CODER.apply_deltas(gather_rows(priors, indices), deltas)
        reference = _BOX_CODER.apply_deltas(boxes.detach(), self.deltas[:count])
        return self.content[:count].expand(tokens.shape[0], -1, -1), reference, gather_rows(logits, indices), boxes


class ReplicatedQueries(nn.Module):
    """Training uses `replica_count` replicas, each with its own weights and its own matching. Inference uses `main`."""

    provides = frozenset({"reference"})

    def __init__(self, *, dim: int, num_channels: int, num_queries: int, num_extra: int, replica_count: int) -> None:
        super().__init__()
        self.num_queries = num_queries
        self.main, *replicas = (QueryReplica(dim, num_channels, num_queries + num_extra) for _ in range(replica_count))
        self.replicas = nn.ModuleList(replicas)

    def forward(self, features: Features, count: int) -> tuple[Queries, Proposals]:
        priors, invalid = compute_priors(features)
        inputs = features.tokens * ~invalid, priors.masked_fill(invalid, 0), min(count, priors.shape[1])
        replicas = [self.main, *(self.replicas if self.training else ())]
        outputs = zip(*(replica(*inputs) for replica in replicas), strict=True)
        content, reference, logits, boxes = (torch.cat(tensors, 1) for tensors in outputs)
        queries = Queries(content, reference=reference, replica_count=len(replicas))
        return queries, Proposals("interm", Predictions(logits, boxes).map_tensors(queries.fold_replicas), False)
