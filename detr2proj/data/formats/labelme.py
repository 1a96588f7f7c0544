"""Reads labelme: one JSON file per image. Each shape, or group of shapes, is one object."""

import json
import math
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from .coco import has_key
from .labels import Labels, Splits, compute_enclosing_box, normalise_class_name, report_parse_errors
from .paths import ImageFinder, group_by_split, list_files, list_image_directories

_NO_GROUP = ("none", "null", "nan", "")  # values that scripts write for a missing group_id
_UNIT_CIRCLE = np.array([(math.cos(index * math.tau / 64), math.sin(index * math.tau / 64)) for index in range(64)])


def find_splits(path: Path) -> Splits:
    files = list_files(path, (".json",)) if path.is_dir() else []
    directories = {file.parent for file in files if has_key(file, "imagePath", "")}
    # Every JSON file in these directories is read, so that corrupt files are reported. COCO files are excluded.
    files = [file for file in files if file.parent in directories and not has_key(file, "categories", "[")]
    return {split: partial(_read_labels, path, group) for split, group in group_by_split(files, path).items()}


def _get_shape_points(shape: dict[str, Any]) -> list[tuple[float, float]]:
    points = [(float(x), float(y)) for x, y in shape["points"]]
    if shape.get("shape_type") != "circle":
        return points
    (x, y), radius = points[0], math.dist(*points)
    return [(x - radius, y - radius), (x + radius, y + radius)]


def _convert_to_mask_part(shape: dict[str, Any]) -> Any:
    points, shape_type = np.array(shape["points"], float), shape.get("shape_type")
    if shape_type == "mask":
        return {"png": shape.get("mask"), "position": tuple(points.min(0).astype(int).tolist())}
    if shape_type == "circle":
        return points[0] + math.dist(*points) * _UNIT_CIRCLE
    if shape_type == "rectangle" and len(points) == 2:
        return np.stack([points[[0, 1, 1, 0], 0], points[[0, 0, 1, 1], 1]], 1)
    return points


def _find_image(finder: ImageFinder, file: Path, contents: dict[str, Any]) -> str:
    """Tries the stem of `file` first, because imagePath is stale after the image and label file are renamed."""
    try:
        return finder.find_image(file.stem, contents["imagePath"])
    except ValueError:
        if not contents.get("imageData"):
            raise
        return str(file)  # `images.py` reads the embedded copy


def _read_labels(root: Path, files: list[Path]) -> Labels:
    labels = Labels(str(root), "shapes[{}]")
    finders = {
        directory: ImageFinder(list_image_directories(directory), labels)
        for directory in {file.parent for file in files}
    }
    shape_types: Counter[str | None] = Counter()
    for file in files:
        with report_parse_errors(file):
            contents = json.loads(file.read_bytes())
            image_file = _find_image(finders[file.parent], file, contents)
            size, shapes = map(contents.get, ("imageHeight", "imageWidth")), list(contents["shapes"])
            image_index = labels.add_image(
                image_file, file.relative_to(root).with_suffix("").as_posix(), str(file), *size
            )
        objects: dict[tuple[str, str], tuple[int, list[tuple[float, float]], list[Any]]] = {}
        for shape_index, shape in enumerate(shapes):
            with report_parse_errors(file, f"shapes[{shape_index}]"):
                if (
                    shape.get("shape_type") in ("point", "points", "line", "linestrip")
                    or shape["label"] == "__ignore__"
                ):
                    labels.notes["points, lines and ignored regions dropped"] += 1
                    continue
                group = str(shape.get("group_id")).strip().lower()
                group = f"ungrouped {shape_index}" if group in _NO_GROUP else group
                _, points, parts = objects.setdefault(
                    (normalise_class_name(shape["label"]), group), (shape_index, [], [])
                )
                points += _get_shape_points(shape)
                parts.append(_convert_to_mask_part(shape))
                shape_types[shape.get("shape_type")] += 1
        for (name, _), (shape_index, points, parts) in objects.items():
            with report_parse_errors(file, f"shapes[{shape_index}]"):
                flags = {"difficult": shapes[shape_index].get("difficult"), **(shapes[shape_index].get("flags") or {})}
                box = compute_enclosing_box(*zip(*points, strict=True))
                labels.add_object(image_index, labels.get_or_add_label(name), box, shape_index, flags=flags, mask=parts)
    if 2 * shape_types["rectangle"] > shape_types.total():  # an export of boxes
        labels.masks = [None] * len(labels.masks)
    else:
        labels.notes["rectangles among other shapes, which a mask model fills"] += shape_types["rectangle"]
    return labels
