"""Computes every loss term for every query group and decoder layer."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..regions import compile_region
from ..structures import Assignment, Output, Predictions, QueryGroup, Targets
from .class_losses import ClassLoss
from .matcher import Matcher
from .pooling import pool_assignments
from .terms import LossTerm


class Supervision(NamedTuple):
    """One query group's inputs to the loss terms."""

    predictions: Predictions
    targets: Targets
    assignment: Assignment
    normaliser: Tensor


class Criterion(nn.Module):
    """Computes all losses. Subclasses `nn.Module`, so that the parameters of the loss terms are trained and saved.

    The same applies to the parameters of `class_loss`. If `pools_pairs`, the box terms of the main group and the
    proposals use the union of all their matches, as in D-FINE.
    """

    def __init__(
        self, *, matcher: Matcher, class_loss: ClassLoss, terms: Sequence[LossTerm], pools_pairs: bool = False
    ) -> None:
        super().__init__()
        self.matcher, self.class_loss, self.terms, self.pools_pairs = matcher, class_loss, tuple(terms), pools_pairs
        self.term_modules = nn.ModuleDict({term.name: term for term in terms if isinstance(term, nn.Module)})

    def forward(self, output: Output, targets: Targets, num_objects: Tensor) -> dict[str, Tensor]:
        """Returns weighted losses, normalised by `num_objects` and named `loss_<term>[_<earlier layer>][_<group>]`."""
        if (replica_count := len(output.layers[0].logits) // len(targets.counts)) > 1:
            targets = tree_map_only(Tensor, lambda tensor: tensor.repeat_interleave(replica_count, 0), targets)
            num_objects = num_objects * replica_count
        groups = list(output.groups)
        matched = [self._match_group(output.layers, group, targets, num_objects) for group in groups]
        if (proposals := output.proposals) is not None:
            if proposals.class_agnostic:
                targets = targets._replace(labels=torch.zeros_like(targets.labels))
            groups.append(QueryGroup(proposals.name, slice(None)))
            matched.append(self._match_group([proposals.predictions], groups[-1], targets, num_objects))
        pooled = _pool_pairs(matched, output) if self.pools_pairs else matched
        losses: dict[str, Tensor] = {}
        for group, own_pairs, pooled_pairs in zip(groups, matched, pooled, strict=True):
            layer_names = [*map(str, range(len(own_pairs.predictions.logits) - 1)), ""]
            losses |= {
                "_".join(filter(None, ["loss", name, layer_name, group.name])): loss
                for name, per_layer in self._compute_term_losses(own_pairs, pooled_pairs).items()
                for layer_name, loss in zip(layer_names[-len(per_layer) :], group.weight * per_layer, strict=True)
            }
        return losses

    def _match_group(
        self, layers: Sequence[Predictions], group: QueryGroup, targets: Targets, num_objects: Tensor
    ) -> Supervision:
        predictions = Predictions.stack_layers([layer.slice_queries(group.span) for layer in layers])
        with torch.no_grad():
            detached = predictions.map_tensors(Tensor.detach)
            assignment = group.assignment or self.matcher(detached, targets, int(group.repeats))
        return Supervision(predictions, targets, assignment, num_objects * group.repeats)

    @compile_region()
    def _compute_term_losses(self, own_pairs: Supervision, pooled_pairs: Supervision) -> dict[str, Tensor]:
        losses: dict[str, Tensor] = {}
        for term in self.terms:
            loss = term.compute_loss(*(pooled_pairs if getattr(term, "uses_pooled_pairs", False) else own_pairs))
            losses.update(loss if isinstance(loss, dict) else {term.name: loss})
        return losses


def _pool_pairs(matched: Sequence[Supervision], output: Output) -> list[Supervision]:
    """Gives the main group and its proposals the union of their pairs, and scales their normaliser accordingly."""
    has_query_proposals = output.proposals is not None and not output.proposals.class_agnostic
    main, indices = matched[0], (0, len(matched) - 1) if has_query_proposals else (0,)
    union = pool_assignments([matched[i].assignment for i in indices], main.targets, main.predictions.logits.shape[2])
    # This batch's pairs per object approximate the mean over all processes, which would need a collective.
    normaliser = main.normaliser * union.valid.sum().clamp(min=1) / main.targets.counts.sum().clamp(min=1)
    return [
        group._replace(assignment=union, normaliser=normaliser)
        if index in indices
        else group._replace(assignment=replace(group.assignment, main_matched_fraction=union.main_matched_fraction))
        for index, group in enumerate(matched)
    ]
