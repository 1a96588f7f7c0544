"""Matches detections to objects at an IoU of 0.5, and classifies each error as TIDE does (Bolya et al., 2020)."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from pycocotools import mask as coco_mask

from ...data.dataset import DetectionDataset

MATCH_IOU, BACKGROUND_IOU = 0.5, 0.1


class Outcome(IntEnum):
    CORRECT = 0
    CLASS = 1  # matches the box of an object of another class
    LOCATION = 2  # overlaps an object of its class, by too little to match
    DUPLICATE = 3  # matches an object that a better detection has taken
    BACKGROUND = 4  # none of the above
    IGNORED = 5  # matches a crowd region or an excluded object, or has a class without objects and matches nothing


class Matches(NamedTuple):
    """One row per detection, by image and then by descending score."""

    images: np.ndarray  # indices into the data set
    boxes: np.ndarray  # [detections, 4], x, y, width and height
    scores: np.ndarray
    labels: np.ndarray
    outcomes: np.ndarray  # `Outcome` values
    objects: np.ndarray  # the index in the data set of the object that the outcome refers to, or -1


def find_scored_objects(dataset: DetectionDataset) -> np.ndarray:
    return ~dataset.crowd & (dataset.exclusions == 0)


def match_detections(dataset: DetectionDataset, detections: Sequence[np.ndarray]) -> Matches:
    """Matches `detections`, which has one array per image with rows (x, y, width, height, score, label)."""
    is_scored, results = find_scored_objects(dataset), []
    for index, rows in enumerate(detections):
        rows = rows[np.argsort(-rows[:, 4], kind="stable")]
        span, labels = slice(dataset.starts[index], dataset.starts[index + 1]), rows[:, 5].astype(int)
        overlaps = coco_mask.iou(rows[:, :4], dataset.boxes[span].astype(float), dataset.crowd[span].tolist())
        overlaps = np.reshape(overlaps, (len(rows), span.stop - span.start))
        outcomes, objects = _classify_detections(overlaps, labels[:, None] == dataset.labels[span], is_scored[span])
        objects = np.where(objects < 0, -1, objects + span.start)
        results.append((np.full(len(rows), index), rows[:, :4], rows[:, 4], labels, outcomes, objects))
    matches = Matches(*map(np.concatenate, zip(*results, strict=True)))
    # The data may not label these classes at all, and AP ignores them too.
    is_unlabelled = ~np.isin(matches.labels, dataset.labels[is_scored])
    matches.outcomes[is_unlabelled & (matches.outcomes == Outcome.BACKGROUND)] = Outcome.IGNORED
    return matches


def _classify_detections(
    overlaps: np.ndarray, is_same_class: np.ndarray, is_scored: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each detection's outcome and object, given `overlaps` [detections, objects] within one image."""
    outcomes, objects = np.full(len(overlaps), Outcome.BACKGROUND.value), np.full(len(overlaps), -1)
    if not overlaps.size:
        return outcomes, objects
    same_class, other_class = overlaps * (is_same_class & is_scored), overlaps * (~is_same_class & is_scored)
    is_candidate = same_class.max(1) >= MATCH_IOU
    for outcome, values, condition in (  # a later rule overrides an earlier one
        (Outcome.DUPLICATE, same_class, is_candidate),
        (Outcome.LOCATION, same_class, (same_class.max(1) >= BACKGROUND_IOU) & ~is_candidate),
        (Outcome.CLASS, other_class, (other_class.max(1) >= MATCH_IOU) & ~is_candidate),
    ):
        outcomes[condition], objects[condition] = outcome, values.argmax(1)[condition]
    is_ignored = (overlaps * (is_same_class & ~is_scored)).max(1) >= MATCH_IOU
    outcomes[is_ignored], objects[is_ignored] = Outcome.IGNORED, -1
    for row in np.flatnonzero(is_candidate):
        if same_class[row, column := same_class[row].argmax()] >= MATCH_IOU:
            outcomes[row], objects[row], same_class[:, column] = Outcome.CORRECT, column, 0
    return outcomes, objects
