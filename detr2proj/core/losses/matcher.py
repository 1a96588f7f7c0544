"""Hungarian assignment of queries to objects."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from ...ops.assignment import solve_assignment
from ..regions import compile_region
from ..structures import Assignment, Predictions, Targets
from .terms import LossTerm

_NON_FINITE_COST = 1e6  # replaces a NaN or infinite cost; the trainer skips a step with a non-finite loss


class Matcher(Protocol):
    def __call__(self, predictions: Predictions, targets: Targets, repeats: int) -> Assignment:
        """Assigns `repeats` queries to each object, per layer and image. `predictions` is detached."""


@dataclass(frozen=True)
class HungarianMatcher:
    """Minimises the sum of the costs of `terms`."""

    terms: Sequence[LossTerm]

    @compile_region()
    def compute_costs(self, predictions: Predictions, targets: Targets) -> Tensor:
        """Returns the total cost [K, B, N, Q] of assigning each query to each target slot."""
        costs = [cost for term in self.terms if (cost := term.compute_cost(predictions, targets)) is not None]
        if not costs:
            raise ValueError(
                "Hungarian matching requires a term in MODEL.DETR.LOSS.TERMS that defines a matching cost, such as "
                f"'ce', 'bbox' or 'giou'; got {[term.name for term in self.terms]}."
            )
        return sum(costs[1:], costs[0]).nan_to_num(_NON_FINITE_COST, _NON_FINITE_COST, _NON_FINITE_COST)

    def __call__(self, predictions: Predictions, targets: Targets, repeats: int = 1) -> Assignment:
        costs = self.compute_costs(predictions, targets)
        if repeats > 1:
            costs = costs.repeat_interleave(repeats, 2)
        query = solve_assignment(costs, targets.counts * repeats)
        target = torch.arange(costs.shape[2], device=costs.device) // repeats
        return Assignment(query.clamp(min=0), target.repeat(costs.shape[1], 1), query >= 0)
