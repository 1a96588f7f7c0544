"""D-FINE's union of matches, which gives a query the same object in every layer."""

from collections.abc import Sequence

import torch

from ..structures import Assignment, Targets


def pool_assignments(assignments: Sequence[Assignment], targets: Targets, query_count: int) -> Assignment:
    """Assigns each query that any layer of `assignments` matched to its most frequent object."""
    image_count, slot_count = targets.labels.shape
    match_counts = targets.labels.new_zeros(image_count, query_count * slot_count)
    for assignment in assignments:
        # Proposals beyond `query_count` belong to other query groups.
        is_counted = assignment.valid & (assignment.query < query_count)
        pairs = torch.where(is_counted, assignment.query * slot_count + assignment.target, 0)
        match_counts.scatter_add_(1, pairs.transpose(0, 1).flatten(1), is_counted.transpose(0, 1).flatten(1).long())
    counts, target = match_counts.unflatten(1, (query_count, slot_count)).max(-1)
    query, valid = torch.arange(query_count, device=match_counts.device).expand_as(target)[None], counts[None] > 0
    return Assignment(query, target, valid, main_matched_fraction=valid.float().mean())
