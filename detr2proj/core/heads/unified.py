"""Mask DINO's heads, which also score the encoder's tokens and the decoder's initial queries."""

from torch import Tensor, nn

from ..structures import Predictions, Queries
from .mlp import Heads


class UnifiedHeads(Heads):
    """Applies the layer norm twice for classes and masks, and once for boxes, as in the official code."""

    provides = frozenset({"unified_heads"})

    def classify_queries(self, classes: nn.Module, x: Tensor, boxes: Tensor) -> Predictions:
        return super().classify_queries(classes, x if self.norm is None else self.norm(x), boxes)

    def predict_from_content(self, content: Tensor, boxes: Tensor) -> Predictions:
        """Returns the class logits and mask head input for `content`, with `boxes` unchanged."""
        return self.classify_queries(self.classes[0], content, boxes)

    def compute_initial_predictions(self, queries: Queries) -> Predictions:
        assert queries.reference is not None
        return self.predict_from_content(queries.content, queries.reference)
