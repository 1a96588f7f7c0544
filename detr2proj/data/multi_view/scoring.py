"""nuScenes' detection metric (Caesar et al., 2020): mAP over centre distances, five errors, and NDS."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .geometry import convert_quaternions
from .nuscenes import MultiViewDataset

ERROR_NAMES = ("mATE", "mASE", "mAOE", "mAVE", "mAAE")
_DISTANCE_THRESHOLDS, _ERROR_THRESHOLD = (0.5, 1.0, 2.0, 4.0), 2.0
_RECALLS, _FIRST_RECALL_INDEX, _MIN_PRECISION = np.linspace(0, 1, 101), 11, 0.1
_MAX_DISTANCES = {"barrier": 30, "traffic_cone": 30, "pedestrian": 40, "bicycle": 40, "motorcycle": 40}  # others: 50
_ERROR_COUNTS = {"barrier": 3, "traffic_cone": 2}  # these classes have only the first errors
_CYCLES = ("bicycle", "motorcycle")
_MOVING_SPEED = 0.2
_ATTRIBUTES = {  # when stationary and when moving
    **dict.fromkeys(("car", "truck", "trailer", "construction_vehicle"), ("vehicle.parked", "vehicle.moving")),
    **dict.fromkeys(_CYCLES, ("cycle.without_rider", "cycle.with_rider")),
    "bus": ("vehicle.stopped", "vehicle.moving"),
    "pedestrian": ("pedestrian.standing", "pedestrian.moving"),
}


class Objects(NamedTuple):
    """Boxes in the global frame, sorted by sample."""

    samples: np.ndarray
    labels: np.ndarray
    boxes: np.ndarray
    attributes: np.ndarray
    scores: np.ndarray

    def select_rows(self, selection: np.ndarray) -> "Objects":
        return Objects(*(column[selection] for column in self))


def infer_attribute(class_name: str, speed: float) -> str:
    return _ATTRIBUTES.get(class_name, ("", ""))[int(speed > _MOVING_SPEED)]


def _drop_unscored_objects(objects: Objects, dataset: MultiViewDataset) -> Objects:
    """Drops objects beyond their class's range, and cycles inside a bicycle rack."""
    distances = np.linalg.norm(objects.boxes[:, :2] - dataset.ego_positions[objects.samples, :2], axis=1)
    is_kept = distances < np.array([_MAX_DISTANCES.get(name, 50) for name in dataset.class_names])[objects.labels]
    is_cycle = np.isin(dataset.class_names, _CYCLES)[objects.labels]
    for sample, racks in dataset.bicycle_racks.items():
        span = slice(*objects.samples.searchsorted([sample, sample + 1]))
        for rack in racks:
            offsets = (objects.boxes[span, :3] - rack.translation) @ convert_quaternions(rack.rotation)[0]
            is_kept[span] &= ~(is_cycle[span] & (abs(offsets) <= np.array(rack.size)[[1, 0, 2]] / 2).all(1))
    return objects.select_rows(is_kept)


def _match_detections(ranked: Objects, truth: Objects) -> dict[float, np.ndarray]:
    """Returns, per threshold, the index in `truth` that each of the `ranked` detections matches, or -1."""
    starts, ends = (truth.samples.searchsorted(ranked.samples, side) for side in ("left", "right"))
    rows = np.repeat(np.arange(len(starts)), counts := ends - starts)
    columns = np.arange(len(rows)) + np.repeat(starts + counts - counts.cumsum(), counts)
    distances = np.linalg.norm(ranked.boxes[rows, :2] - truth.boxes[columns, :2], axis=1)
    matches = {}
    for threshold in _DISTANCE_THRESHOLDS:
        candidates = np.flatnonzero(distances < threshold)
        candidates = candidates[np.lexsort([distances[candidates], rows[candidates]])]
        matches[threshold], matched_columns = np.full(len(starts), -1), set()
        for row, column in zip(rows[candidates].tolist(), columns[candidates].tolist(), strict=True):
            if column not in matched_columns and matches[threshold][row] < 0:
                matches[threshold][row] = column
                matched_columns.add(column)
    return matches


def _compute_pair_errors(detections: Objects, truth: Objects, yaw_period: float) -> np.ndarray:
    """Returns the five errors [5, pairs], with NaN where one is undefined."""
    differences, sizes = truth.boxes - detections.boxes, (detections.boxes[:, 3:6], truth.boxes[:, 3:6])
    intersection = np.minimum(*sizes).prod(1)
    return np.stack(
        [
            np.linalg.norm(differences[:, :2], axis=1),
            1 - intersection / (sizes[0].prod(1) + sizes[1].prod(1) - intersection),
            abs((differences[:, 6] + yaw_period / 2) % yaw_period - yaw_period / 2),
            np.linalg.norm(differences[:, 7:], axis=1),
            np.where(truth.attributes == "", np.nan, truth.attributes != detections.attributes),
        ]
    )


def _score_class(ranked: Objects, truth: Objects, yaw_period: float) -> tuple[float, np.ndarray]:
    """Returns one class's AP and its five errors."""
    average_precisions, errors = [], np.ones(len(ERROR_NAMES))
    for threshold, matches in _match_detections(ranked, truth).items():
        if not (is_match := matches >= 0).any():
            average_precisions.append(0.0)
            continue
        recalls, precisions = is_match.cumsum() / len(truth.labels), is_match.cumsum() / np.arange(1, len(matches) + 1)
        precisions, scores = (
            np.interp(_RECALLS[_FIRST_RECALL_INDEX:], recalls, y, right=0) for y in (precisions, ranked.scores)
        )
        average_precisions.append((precisions - _MIN_PRECISION).clip(0).mean() / (1 - _MIN_PRECISION))
        if threshold == _ERROR_THRESHOLD and scores.any():
            matched = ranked.select_rows(is_match)
            pair_errors = _compute_pair_errors(matched, truth.select_rows(matches[is_match]), yaw_period)
            counts = (~np.isnan(pair_errors)).cumsum(1)
            running_means = np.where(counts[:, -1:], np.nancumsum(pair_errors, 1) / counts.clip(1), 1)
            errors = np.array(
                [np.interp(scores[scores > 0], matched.scores[::-1], y[::-1]).mean() for y in running_means]
            )
    return float(np.mean(average_precisions)), errors


def _select_scored_objects(detections: Objects, dataset: MultiViewDataset) -> Iterator[tuple[Objects, Objects]]:
    """Yields each class's detections, in descending score order, and its ground truth."""
    scores = np.ones(len(dataset.labels))
    truth = Objects(dataset.image_indices, dataset.labels, dataset.global_boxes, dataset.attributes, scores)
    detections, truth = (_drop_unscored_objects(objects, dataset) for objects in (detections, truth))
    ranked = detections.select_rows(detections.scores.argsort(kind="stable")[::-1])
    for label in range(len(dataset.classes)):
        yield ranked.select_rows(ranked.labels == label), truth.select_rows(truth.labels == label)


def rank_outcomes(detections: Objects, dataset: MultiViewDataset) -> tuple[np.ndarray, np.ndarray, int]:
    """Returns the descending scores, whether each detection matches an object within 2 m, and the object count."""
    pairs = list(_select_scored_objects(detections, dataset))
    scores = np.concatenate([ranked.scores for ranked, _ in pairs])
    is_correct = np.concatenate([_match_detections(*pair)[_ERROR_THRESHOLD] >= 0 for pair in pairs])
    order = np.argsort(-scores, kind="stable")
    return scores[order], is_correct[order], sum(len(truth.labels) for _, truth in pairs)


def score_detections(detections: Objects, dataset: MultiViewDataset) -> dict[str, float]:
    """Returns mAP, NDS and each class's AP in percent, and the five mean errors."""
    class_aps, class_errors = {}, []
    for name, (predicted, expected) in zip(
        dataset.class_names, _select_scored_objects(detections, dataset), strict=True
    ):
        class_aps[f"AP-{name}"], errors = _score_class(predicted, expected, np.pi if name == "barrier" else 2 * np.pi)
        errors[_ERROR_COUNTS.get(name, len(errors)) :] = np.nan
        class_errors.append(errors)
    mean_ap, mean_errors = np.mean([*class_aps.values()]), np.nanmean(class_errors, 0)
    summary = {"mAP": 100 * mean_ap, "NDS": 10 * (5 * mean_ap + (1 - mean_errors).clip(0).sum())}
    summary |= dict(zip(ERROR_NAMES, mean_errors, strict=True)) | {key: 100 * ap for key, ap in class_aps.items()}
    return {key: float(value) for key, value in summary.items()}
