"""YOLO's label files: one per image, with a row per object."""

import os
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from ...errors import UserError
from .labels import Id, Labels, compute_enclosing_box, read_numbered_lines, report_parse_errors
from .paths import list_files

CLASS_LIST_SUFFIXES = ("classes.txt", "_darknet.labels", ".names")


@dataclass(frozen=True)
class ExportMetadata:
    classes: dict[Id, str]
    files: Sequence[Path]  # metadata files such as data.yaml, as opposed to images and label files
    has_keypoints: bool = False


def find_label_files(image_directory: Path) -> dict[str, Path]:
    """Returns label files by stem, from the parallel labels/ directory or, failing that, from `image_directory`."""
    parts = Path(os.path.abspath(image_directory)).parts
    label_directories = (
        Path(*parts[:index], name, *parts[index + 1 :])
        for index in reversed(range(len(parts)))
        if parts[index].lower() in ("images", "img", "imgs", "jpegimages")
        for name in ("labels", "Labels", "annotations")
    )
    listings = (
        list_files(directory, (".txt",), max_depth=1)
        for directory in (*label_directories, image_directory)
        if directory.is_dir()
    )
    return {file.stem: file for file in next(filter(None, listings), [])}


def _is_track_id(field: str) -> bool:
    return field.isdecimal() and int(field) > 0


def _parse_shape(fields: list[str], has_keypoints: bool, has_polygons: bool) -> tuple[Sequence[float], Any]:
    """Parses a box or a polygon. Returns (x, y, width, height), and for a polygon the mask's parts.

    Ultralytics' `save_txt` may append a confidence and a track id to a box, so six values are not always a triangle.
    """
    values = [float(field) for field in fields]
    is_tracked = len(values) == 6 and _is_track_id(fields[5]) and (values[5] > 1 or not has_polygons)
    if has_keypoints or len(values) == 5 or is_tracked:
        values = values[:4]
    if not all(-0.5 <= value <= 1.5 for value in values):
        raise ValueError("coordinates must be fractions of the image size, from 0 to 1")
    if len(values) == 4:
        x, y, width, height = values
        return (x - width / 2, y - height / 2, width, height), None
    if len(values) < 6 or len(values) % 2:
        raise ValueError(
            "expected a class and then either centre x, centre y, width and height, or a polygon; "
            f"got {len(values)} value(s) after the class"
        )
    return compute_enclosing_box(values[::2], values[1::2]), [array("d", values)]


def _has_polygons(files: Sequence[Path]) -> bool:
    rows = (line.split() for file in files for _, line in read_numbered_lines(file))
    return any(len(row) > 7 or (len(row) == 7 and not _is_track_id(row[6])) for row in rows)


def read_labels(root: Path, metadata: ExportMetadata, images: list[Path], require_images: bool) -> Labels:
    """Reads the label files of `images`. With `require_images`, a label file without an image raises `UserError`."""
    labels = Labels(str(root), "line {}", is_normalised=True, classes=dict(metadata.classes))
    labels.metadata_files += map(str, metadata.files)
    label_by_id = {id_: label for label, id_ in enumerate(labels.classes)}
    label_files = {directory: find_label_files(directory) for directory in {image.parent for image in images}}
    unmatched_files = dict.fromkeys(file for files in label_files.values() for file in files.values())
    used_files = [file for image in images if (file := label_files[image.parent].get(image.stem))]
    has_polygons = cache(partial(_has_polygons, used_files))
    if images and not used_files:
        raise UserError(
            f"No image in '{images[0].parent}' has a label file, in that directory or the parallel labels/ directory."
        )
    for image in dict.fromkeys(images):
        file = label_files[image.parent].get(image.stem)
        index = labels.add_image(str(image), Path(os.path.relpath(image, root)).as_posix(), str(file or image))
        if file is None:
            labels.notes["images without a label file, treated as background"] += 1
            continue
        if unmatched_files.pop(file, "matched") == "matched":
            raise UserError(f"'{file}' matches both '{image}' and another image with the same stem. Rename one image.")
        for line_number, line in read_numbered_lines(file):
            with report_parse_errors(file, f"line {line_number} = {line:.80}"):
                id_, fields = float(line.split()[0]), line.split()[1:]
                if id_ not in label_by_id:
                    raise ValueError(f"the list of {len(label_by_id)} classes has no class id {id_:g}")
                box, mask = _parse_shape(fields, metadata.has_keypoints, len(fields) == 6 and has_polygons())
                labels.add_object(index, label_by_id[id_], box, line_number, mask=mask)
    for file in unmatched_files if require_images else ():
        lines = read_numbered_lines(file)
        if not file.name.endswith(CLASS_LIST_SUFFIXES) and lines and lines[0][1].split()[0].isdigit():  # not a README
            raise UserError(f"'{file}' has no image of the same name. Restore the image, or remove its labels.")
    return labels
