"""Readers for annotation formats. Each module's `find_splits(path)` returns the splits that it detects in `path`."""

import logging
import math
from pathlib import Path

from ...errors import UserError
from . import coco, labelme, voc, yolo
from .labels import Splits

logger = logging.getLogger(__name__)

_FINDERS = {
    "YOLO": yolo.find_splits,
    "Pascal VOC": voc.find_splits,
    "labelme": labelme.find_splits,
    "COCO": coco.find_splits,
}


def detect_format(path: Path) -> tuple[str, Splits]:
    """Returns the format name and the splits. If `path` has several formats, selects the one with the most objects."""
    try:
        splits_by_format = {name: splits for name, find_splits in _FINDERS.items() if (splits := find_splits(path))}
    except OSError as error:
        raise UserError(f"Cannot read '{path}': {error}") from error
    if not splits_by_format:
        raise UserError(
            f"Found no labels in '{path}'. Pass a COCO JSON file, a YOLO data.yaml, or the extracted directory of a "
            "COCO, Pascal VOC, YOLO or labelme export. YOLO labels require a data.yaml or a classes.txt."
        )
    name = next(iter(splits_by_format))
    if len(splits_by_format) > 1:
        counts = {name: _count_objects(splits) for name, splits in splits_by_format.items()}
        name = max(counts, key=lambda name: counts[name])
        logger.warning(f"'{path}' contains labels in several formats, with the object counts {counts}. Using {name}.")
    return name, splits_by_format[name]


def _count_objects(splits: Splits) -> float:
    """Returns the largest object count in `splits`, or infinity on a read error, which is then reported later."""
    try:
        return max(len(read_split().objects) for read_split in splits.values())
    except UserError:
        return math.inf
