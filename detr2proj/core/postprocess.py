"""Selects the top-k predictions as detections, without NMS or a score threshold."""

from typing import NamedTuple

from torch import Tensor

from .layers import gather_rows
from .structures import MaskDecoder


class MaskInputs(NamedTuple):
    """The last layer's outputs for all queries. The task decodes only the masks that it needs."""

    probabilities: Tensor  # [B, Q, C]
    hidden: Tensor  # [B, Q, D]
    boxes: Tensor  # [B, Q, 4]
    decoder: MaskDecoder


class Detections(NamedTuple):
    """Detections in descending score order."""

    boxes: Tensor  # [B, K, 4], encoded as in `Predictions`
    scores: Tensor  # [B, K]
    classes: Tensor  # [B, K]
    queries: Tensor  # [B, K], the query index of each detection
    mask_inputs: MaskInputs | None = None

    def select_top_detections(self, count: int) -> "Detections":
        boxes, scores, classes, queries = (tensor[:, :count] for tensor in self[:4])
        return Detections(boxes, scores, classes, queries, self.mask_inputs)


def select_detections(probabilities: Tensor, boxes: Tensor, limit: int, one_per_query: bool) -> Detections:
    """Returns the top `limit` (query, class) pairs of `probabilities` [B, Q, C], optionally one class per query."""
    if one_per_query:
        scores, classes = probabilities.max(-1)
        scores, queries = scores.topk(min(limit, scores.shape[1]))
        classes = classes.gather(1, queries)
    else:
        scores = probabilities.flatten(1)
        scores, pairs = scores.topk(min(limit, scores.shape[1]))
        queries, classes = pairs // probabilities.shape[2], pairs % probabilities.shape[2]
    return Detections(gather_rows(boxes, queries), scores, classes, queries)
