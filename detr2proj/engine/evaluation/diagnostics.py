"""Warnings about conditions that inflate or cap the AP."""

import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from torch import nn

from ...data.dataset import DetectionDataset
from ...data.splits import SplitHistory, find_shared_images

logger = logging.getLogger(__name__)


@contextmanager
def record_query_counts(model: nn.Module) -> Iterator[set[int]]:
    """Collects the number of queries in each pass. A small image may have fewer tokens than queries."""
    counts: set[int] = set()
    transformer = model.get_submodule("transformer")
    with transformer.register_forward_hook(lambda _, __, output: counts.add(output.groups[0].span.stop)):
        yield counts


def warn_of_training_images(dataset: DetectionDataset, history: SplitHistory) -> int:
    """Warns if `dataset` contains training images from `history`, and returns their count."""
    if count := int(find_shared_images(dataset, history.training).sum()):
        logger.warning(
            f"{count} of the {len(dataset)} validation images in '{dataset.name}' are training images, or identical "
            "or augmented copies of them. The AP is therefore overestimated."
        )
    return count


def warn_of_too_few_queries(dataset: DetectionDataset, num_queries: int, query_counts: Collection[int] = ()) -> None:
    if (token_count := min(query_counts, default=num_queries)) < min(num_queries, dataset.max_object_count):
        logger.warning(
            f"An image in '{dataset.name}' has {dataset.max_object_count} objects, but an input has only {token_count} "
            "tokens to propose queries from, which may cap AP. Raise INPUT.MIN_SIZE_TRAIN and INPUT.MIN_SIZE_TEST."
        )
    if dataset.max_object_count > num_queries:
        logger.warning(
            f"An image in '{dataset.name}' has {dataset.max_object_count} objects, but the model has {num_queries} "
            "queries and detects at most one object per query, which caps AP. "
            "Train with a larger MODEL.DETR.QUERIES.NUM."
        )
