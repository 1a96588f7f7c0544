"""Reads COCO JSON, including the variants that Roboflow, CVAT, Label Studio and FiftyOne write."""

import json
import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ...errors import UserError
from .labels import (
    PARSE_ERRORS,
    Labels,
    Splits,
    create_parse_error,
    normalise_class_name,
    normalise_id,
    parse_flag,
    report_parse_errors,
)
from .paths import ImageFinder, group_by_split, infer_split, list_files, list_image_directories


def has_key(file: Path, key_pattern: str, value_prefix: str) -> bool:
    """Returns whether a key matches `key_pattern` and its value starts with `value_prefix`, without slow parsing."""
    contents = file.read_bytes()
    encoding = json.detect_encoding(contents)
    text = contents if encoding.startswith("utf-8") else contents.decode(encoding, "ignore").encode()
    return re.search(rf'"({key_pattern})"\s*:\s*{re.escape(value_prefix)}'.encode(), text) is not None


def find_splits(path: Path) -> Splits:
    if path.is_file():
        return {"all": partial(read_labels, path)} if path.suffix.lower() == ".json" else {}
    files = [
        file
        for file in list_files(path, (".json",))
        if has_key(file, "images|annotations", "[") or _is_empty_split_file(file, path)
    ]
    return {
        split: partial(_read_single_file, split_files)
        for split, split_files in group_by_split(files, path, by_file_name=True).items()
    }


def _is_empty_split_file(file: Path, root: Path) -> bool:
    """Returns whether `file` is an empty split file, as after a failed download. Reading it reports the error."""
    return file.stat().st_size == 0 and infer_split(file.relative_to(root)) != "all"


def _read_single_file(files: list[Path]) -> Labels:
    files = [file for file in files if file.name.startswith("instances")] or files  # skips COCO's caption files
    if len(files) > 1:
        raise UserError(f"Ambiguous annotation file: {', '.join(map(str, files))}. Pass the path of one file.")
    return read_labels(files[0])


def read_labels(file: Path, directories: Sequence[Path] = (), png_directory: str | None = None) -> Labels:
    with report_parse_errors(file):
        contents = _flatten_segments(json.loads(file.read_bytes()), Path(png_directory or file.with_suffix("")))
    subset = file.stem.removeprefix("instances_").removeprefix("panoptic_")
    image_directories = list_image_directories(file.parent)
    subset_directories = [directory / subset for directory in image_directories]
    return parse_contents(
        str(file), contents, directories or [*image_directories[:1], *subset_directories, *image_directories[1:]]
    )


def _flatten_segments(contents: Any, png_directory: Path) -> Any:
    """Converts the panoptic format, with one annotation and PNG file per image, to one annotation per segment."""
    annotations = contents.get("annotations") if isinstance(contents, dict) else None
    if not (
        annotations
        and isinstance(annotations, list)
        and isinstance(annotations[0], dict)
        and "segments_info" in annotations[0]
    ):
        return contents
    segments = []
    for annotation in annotations:
        file = str(png_directory / annotation["file_name"])
        for segment in annotation["segments_info"]:
            mask = {"file": file, "segment_id": int(segment.pop("id"))}  # the id is unique only within its image
            segments.append(segment | {"image_id": annotation["image_id"], "segmentation": mask})
    return contents | {"annotations": segments}


def parse_contents(name: str, contents: Any, directories: Sequence[Path]) -> Labels:
    labels = Labels(name, "annotations[{}]")
    finder, notes = ImageFinder(directories, labels), labels.notes
    label_by_id: dict[str, int] = {}
    image_index_by_id: dict[str, int] = {}
    annotation_ids: set[str] = set()

    def parse_section(section: str, parse_record: Callable[[int, Any], None]) -> None:
        for record_index, record in enumerate(contents[section]):
            try:
                parse_record(record_index, record)
            except PARSE_ERRORS as error:
                raise create_parse_error(f"'{name}', {section}[{record_index}] = {record!s:.200}", error) from error

    def parse_category(_: int, record: Any) -> None:
        # Roboflow lists the project's name as a first, unused category, the parent of all others.
        is_parent = record.get("supercategory") == "none" and record["name"] in parent_names
        if is_parent and not any(
            normalise_id(annotation["category_id"]) == normalise_id(record["id"])
            for annotation in contents["annotations"]
        ):
            notes["unused parent categories dropped"] += 1
        elif (
            normalise_id(record["id"]) in label_by_id or normalise_class_name(record["name"]) in labels.classes.values()
        ):
            raise ValueError("an earlier category has the same id or name")
        else:
            label_by_id[normalise_id(record["id"])] = len(labels.classes)
            labels.classes[record["id"]] = normalise_class_name(record["name"])
            if not parse_flag(record.get("isthing", 1)):
                labels.stuff_names.add(labels.classes[record["id"]])

    def parse_image(_: int, record: Any) -> None:
        if normalise_id(record["id"]) in image_index_by_id:
            raise ValueError("an earlier image has the same id")
        file = finder.find_image(os.fspath(record["file_name"]))
        image_index_by_id[normalise_id(record["id"])] = labels.add_image(
            file, record["id"], name, *map(record.get, ("height", "width"))
        )
        notes["image ids that are strings"] += isinstance(record["id"], str)

    def parse_annotation(record_index: int, record: Any) -> None:
        id_, crowd, area = normalise_id(record.get("id", f"#{record_index}")), record.get("iscrowd"), record.get("area")
        if id_ in annotation_ids:
            raise ValueError("an earlier annotation has the same id")
        annotation_ids.add(id_)
        index, label = (
            image_index_by_id.get(normalise_id(record["image_id"])),
            label_by_id.get(normalise_id(record["category_id"])),
        )
        if index is None or label is None:
            raise ValueError("no image has this image_id" if index is None else "no category has this category_id")
        if crowd is None or area is None:
            notes["annotations without area or iscrowd"] += 1
        is_crowd = bool(float(crowd or 0))
        if is_crowd and "attributes" in record and isinstance(record.get("segmentation"), dict):
            notes["masks that CVAT marks as crowds, treated as objects"] += 1
            is_crowd = False
        elif is_crowd:
            notes["crowd regions, which are excluded from training and evaluation"] += 1
        box = [float(value) for value in record["bbox"]]
        attributes = record.get("attributes")
        flags = attributes if isinstance(attributes, dict) else {}
        flags = flags | {key: record[key] for key in ("ignore", "difficult") if key in record}
        labels.add_object(
            index, label, box, record_index, is_crowd, float(area or 0), flags, record.get("segmentation")
        )

    if isinstance(contents, dict) and "images" in contents:  # test-dev's file lists images and categories only
        notes["files without 'annotations'"] += "annotations" not in contents
        contents = {"annotations": []} | contents
    for section in ("categories", "images", "annotations"):
        if not isinstance(contents, dict) or not isinstance(contents.get(section), list):
            raise UserError(
                f"'{name}' is not a COCO detection file: it has no list of '{section}'. "
                "For labelme, pass the directory."
            )
    parent_names = [record.get("supercategory") for record in contents["categories"] if isinstance(record, dict)]
    parse_section("categories", parse_category)
    parse_section("images", parse_image)
    parse_section("annotations", parse_annotation)
    notes["annotations with id 0"] += "0" in annotation_ids
    notes["files without 'info'"] += "info" not in contents
    return labels
