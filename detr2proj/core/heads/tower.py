"""PETR's heads, whose classifier has two hidden layers."""

from typing import Any

from torch import Tensor, nn

from ..layers import Linear, call_in_float32
from ..structures import Predictions
from .mlp import Heads


class ClassTowerHeads(Heads):
    def __init__(self, *, dim: int, **arguments: Any) -> None:
        super().__init__(dim=dim, **arguments)
        self.tower = nn.Sequential(
            *(layer for _ in range(2) for layer in (Linear(dim, dim), nn.LayerNorm(dim), nn.ReLU()))
        )

    def classify_queries(self, classes: nn.Module, x: Tensor, boxes: Tensor) -> Predictions:
        return super().classify_queries(classes, call_in_float32(self.tower, x), boxes)
