"""Precision, recall, thresholds, confusions and the cost of each kind of error, all for boxes at an IoU of 0.5."""

from collections import Counter
from typing import Any

import numpy as np

from ...data.dataset import DetectionDataset
from .matching import Matches, Outcome, find_scored_objects

_RECALLS = np.linspace(0, 1, 101)
_ERRORS = (Outcome.CLASS, Outcome.LOCATION, Outcome.DUPLICATE, Outcome.BACKGROUND)
_WORST_IMAGE_COUNT = 12


def find_best_threshold(scores: np.ndarray, is_correct: np.ndarray, object_count: int) -> tuple[float | None, float]:
    """Returns the lowest kept score that maximises F1, and that F1. `scores` is descending. None if F1 is 0."""
    if not is_correct.any():
        return None, 0.0
    f1 = 2 * is_correct.cumsum() / (np.arange(1, len(scores) + 1) + object_count)
    best = np.where(np.diff(scores, append=-1) < 0, f1, -1).argmax()  # a threshold cannot split equal scores
    return float(scores[best]), float(f1[best])


def _interpolate_precisions(is_correct: np.ndarray, object_count: int) -> np.ndarray:
    """Returns COCO's interpolated precision at `_RECALLS`, for detections in descending score order."""
    correct_counts = np.arange(1, is_correct.sum() + 1)
    envelope = np.maximum.accumulate((correct_counts / (np.flatnonzero(is_correct) + 1))[::-1])[::-1]
    return np.append(envelope, 0)[(correct_counts / max(object_count, 1)).searchsorted(_RECALLS)]


def _compute_mean_ap(labels: np.ndarray, is_correct: np.ndarray, object_counts: np.ndarray) -> float:
    """Returns AP50 in percent, over the classes with objects. Detections are in descending score order."""
    order = np.argsort(labels, kind="stable")
    by_class = np.split(is_correct[order], labels[order].searchsorted(np.arange(1, len(object_counts))))
    aps = [_interpolate_precisions(*pair).mean() for pair in zip(by_class, object_counts, strict=True) if pair[1]]
    return 100 * float(np.mean(aps or [0]))


class Analysis:
    """Counts use the detections at or above the best threshold. Curves and AP use all detections."""

    def __init__(self, dataset: DetectionDataset, matches: Matches) -> None:
        order = np.argsort(-matches.scores, kind="stable")
        order = order[matches.outcomes[order] != Outcome.IGNORED]
        self.dataset, self.matches = dataset, Matches(*(column[order] for column in matches))
        self.is_scored, self.is_correct = find_scored_objects(dataset), self.matches.outcomes == Outcome.CORRECT
        self.object_counts = self._count_by_class(dataset.labels[self.is_scored])
        self.threshold, self.f1 = find_best_threshold(self.matches.scores, self.is_correct, self.is_scored.sum())
        self.is_kept = self.matches.scores >= (0.5 if self.threshold is None else self.threshold)
        self.is_found = self._mark_objects(self.is_kept & self.is_correct)
        self.is_missed = self._find_missed_objects(self.is_kept)

    def _count_by_class(self, labels: np.ndarray) -> np.ndarray:
        return np.bincount(labels, minlength=len(self.dataset.classes))

    def _mark_objects(self, selection: np.ndarray) -> np.ndarray:
        """Returns a mask of the objects that the detections in the mask `selection` refer to."""
        return np.isin(np.arange(len(self.is_scored)), self.matches.objects[selection])

    def _find_missed_objects(self, selection: np.ndarray) -> np.ndarray:
        """Returns a mask of the objects that no selected detection finds, even with a wrong class or location."""
        return self.is_scored & ~self._mark_objects(selection & (self.matches.outcomes <= Outcome.LOCATION))

    def _select_best_per_object(self, selection: np.ndarray, is_taken: np.ndarray) -> np.ndarray:
        """Returns the index of the best detection in the mask `selection` for each object that is not taken."""
        rows = np.flatnonzero(selection)
        rows = rows[~is_taken[self.matches.objects[rows]]]
        return rows[np.unique(self.matches.objects[rows], return_index=True)[1]]

    def summarise_classes(self) -> dict[str, dict[str, Any]]:
        summaries = {}
        for label, (name, count) in enumerate(zip(self.dataset.class_names, self.object_counts.tolist(), strict=True)):
            rows = np.flatnonzero(self.matches.labels == label)
            is_correct, kept_count = self.is_correct[rows], int(self.is_kept[rows].sum())
            correct_count = int(is_correct[:kept_count].sum())
            threshold, f1 = find_best_threshold(self.matches.scores[rows], is_correct, count)
            summaries[name] = {
                "objects": count,
                "detections": kept_count,
                "correct": correct_count,
                "precision": correct_count / kept_count if kept_count else None,
                "recall": correct_count / count if count else None,
                "best_threshold": threshold,
                "best_f1": f1,
                "precision_curve": _interpolate_precisions(is_correct, count).round(4).tolist() if count else [],
            }
        return summaries

    def count_confusions(self) -> list[dict[str, Any]]:
        """Returns the non-zero cells. Each object and each kept detection is in one cell; None stands for no match."""
        matches, object_labels = self.matches, self.dataset.labels
        confused_rows = self._select_best_per_object(self.is_kept & (matches.outcomes == Outcome.CLASS), self.is_found)
        is_paired = self.is_kept & self.is_correct
        is_paired[confused_rows] = True
        actual = np.full(len(is_paired), -1)
        actual[is_paired] = object_labels[matches.objects[is_paired]]
        cells = Counter(zip(actual[self.is_kept].tolist(), matches.labels[self.is_kept].tolist(), strict=True))
        cells.update((label, -1) for label in object_labels[self.is_scored & ~self._mark_objects(is_paired)].tolist())
        names = [*self.dataset.class_names, None]
        return [{"actual": names[a], "predicted": names[b], "count": count} for (a, b), count in sorted(cells.items())]

    def summarise_errors(self) -> dict[str, dict[str, float]]:
        """Returns each kind's count, and the AP50 that fixing only that kind would gain."""
        matches, errors = self.matches, {}
        base_ap = _compute_mean_ap(matches.labels, self.is_correct, self.object_counts)
        is_matched = self._mark_objects(self.is_correct)
        for outcome in _ERRORS:
            is_error, labels, is_correct = matches.outcomes == outcome, matches.labels.copy(), self.is_correct.copy()
            if outcome in (Outcome.CLASS, Outcome.LOCATION):  # the best such detection now finds its unmatched object
                rows = self._select_best_per_object(is_error, is_matched)
                labels[rows], is_correct[rows] = self.dataset.labels[matches.objects[rows]], True
            is_retained = is_correct | ~is_error
            fixed_ap = _compute_mean_ap(labels[is_retained], is_correct[is_retained], self.object_counts)
            errors[outcome.name.lower()] = {
                "count": int((is_error & self.is_kept).sum()),
                "AP50_cost": fixed_ap - base_ap,
            }
        missed_counts = self._count_by_class(self.dataset.labels[self._find_missed_objects(np.ones_like(self.is_kept))])
        fixed_ap = _compute_mean_ap(matches.labels, self.is_correct, self.object_counts - missed_counts)
        return errors | {"missed": {"count": int(self.is_missed.sum()), "AP50_cost": fixed_ap - base_ap}}

    def find_worst_images(self) -> dict[int, tuple[int, int]]:
        """Returns the counts of false detections and of objects not found, for the images with the largest sum."""
        false_counts, unmatched_counts = (
            np.bincount(images, minlength=len(self.dataset))
            for images in (
                self.matches.images[self.is_kept & ~self.is_correct],
                self.dataset.image_indices[self.is_scored & ~self.is_found],
            )
        )
        indices = np.argsort(-(false_counts + unmatched_counts), kind="stable")[:_WORST_IMAGE_COUNT].tolist()
        return {
            i: (int(false_counts[i]), int(unmatched_counts[i]))
            for i in indices
            if false_counts[i] + unmatched_counts[i]
        }

    def build_summary(self) -> dict[str, Any]:
        return {
            "best_threshold": self.threshold,
            "best_f1": self.f1,
            "classes": self.summarise_classes(),
            "confusions": self.count_confusions(),
            "errors": self.summarise_errors(),
            "worst_images": [
                {
                    "file": self.dataset.files[index],
                    "false_detections": false_count,
                    "objects_not_found": unmatched_count,
                }
                for index, (false_count, unmatched_count) in self.find_worst_images().items()
            ],
        }
