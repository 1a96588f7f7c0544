"""Predicts classes and boxes from queries, and computes the next layer's references."""

import math
from copy import deepcopy
from dataclasses import replace
from enum import Enum

from torch import Tensor, nn

from ..boxes import BoxCoder
from ..layers import MLP, Linear, call_in_float32
from ..regions import compile_region
from ..structures import Predictions, Queries


class Refine(Enum):
    NONE = "none"  # every layer starts from the first reference
    DETACHED = "detached"  # each layer starts from the previous layer's box
    LOOK_FORWARD_TWICE = "look_forward_twice"  # as DETACHED, but gradients also flow into the previous box


def build_class_head(dim: int, num_channels: int, use_prior_bias: bool = True) -> Linear:
    head = Linear(dim, num_channels)
    if use_prior_bias:  # every class starts at a probability of 0.01
        nn.init.constant_(head.bias, -math.log(99))
    return head


def build_box_head(dim: int, start_at_reference: bool = True, code_size: int = 4) -> MLP:
    head = MLP(dim, dim, dim, code_size)
    return head.zero_last_layer() if start_at_reference else head


class Heads(nn.Module):
    """Class and box heads. If `num_heads` is 1, all layers share one head.

    `size_bias` sets the first head's initial box size.
    """

    def __init__(
        self,
        *,
        dim: int,
        classes: Linear,
        boxes: MLP,
        num_heads: int,
        num_layers: int,
        norm: bool,
        refine: Refine,
        size_bias: float,
        box_coder: BoxCoder,
        returns_hidden: bool = False,
    ) -> None:
        super().__init__()
        self.num_layers, self.refine, self.box_coder = num_layers, refine, box_coder
        self.returns_hidden = returns_hidden  # True if a mask head requires `Predictions.hidden`
        self.norm = nn.LayerNorm(dim) if norm else None
        self.classes = nn.ModuleList([classes, *(deepcopy(classes) for _ in range(num_heads - 1))])
        self.boxes = nn.ModuleList([boxes, *(deepcopy(boxes) for _ in range(num_heads - 1))])
        boxes.last.bias.data[2:4] += size_bias

    def forward(self, layer: int, queries: Queries) -> tuple[Predictions, Queries]:
        classes, boxes = self.classes[layer % len(self.classes)], self.boxes[layer % len(self.boxes)]
        base_reference = queries.reference if queries.live_reference is None else queries.live_reference
        should_refine = self.refine is not Refine.NONE and layer < self.num_layers - 1
        predictions, refined = self._compute_predictions(
            classes, boxes, queries.content, base_reference, queries.reference, should_refine
        )
        if refined is None:
            return predictions, queries
        live_reference_boxes = refined if self.refine is Refine.LOOK_FORWARD_TWICE else None
        return predictions, replace(queries, reference=refined.detach(), live_reference=live_reference_boxes)

    def classify_queries(self, classes: nn.Module, x: Tensor, boxes: Tensor) -> Predictions:
        return Predictions(call_in_float32(classes, x), boxes, hidden=x.float() if self.returns_hidden else None)

    @compile_region()
    def _compute_predictions(
        self,
        classes: nn.Module,
        boxes: nn.Module,
        content: Tensor,
        base_reference: Tensor | None,
        reference: Tensor | None,
        should_refine: bool,
    ) -> tuple[Predictions, Tensor | None]:
        x = content if self.norm is None else self.norm(content)
        delta = call_in_float32(boxes, x)
        predictions = self.classify_queries(classes, x, self.box_coder.apply_deltas(base_reference, delta))
        if not should_refine:
            return predictions, None
        if self.norm is not None:  # DINO predicts from the normalised state but refines from the unnormalised one
            delta = call_in_float32(boxes, content)
        return predictions, self.box_coder.apply_deltas(reference, delta)
