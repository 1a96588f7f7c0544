"""YOLO: a text file per image, with the classes in data.yaml, classes.txt or obj.names."""

import json
import os
import re
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import yaml

from ...errors import UserError
from ..images import IMAGE_SUFFIXES
from .labels import Id, Labels, Splits, normalise_class_name, read_numbered_lines, report_parse_errors
from .paths import find_split_lists, group_by_split, infer_split, list_files, list_path_suffixes
from .yolo_labels import CLASS_LIST_SUFFIXES, ExportMetadata, find_label_files, read_labels

# If several keys map to one split, the last key takes precedence.
_SPLIT_KEYS = {"train": "train", "validation": "val", "valid": "val", "val": "val", "test": "test"}


def find_splits(path: Path) -> Splits:
    if path.is_file():
        yaml_files = [path] if path.suffix.lower() in (".yaml", ".yml") else []
    else:
        yaml_files = _find_yaml_files(path)
    if len(yaml_files) > 1:
        raise UserError(f"Ambiguous data set file: {', '.join(map(str, yaml_files))}. Pass the path of one file.")
    if not yaml_files:
        return _find_splits_without_yaml(path) if path.is_dir() else {}
    file, splits = yaml_files[0], {}
    settings, metadata = _read_yaml(file)
    for key, split in _SPLIT_KEYS.items():
        if not (value := settings.get(key)) or value in ("null", "~", "None"):
            continue
        entries, base_directories = [value] if isinstance(value, str) else value, _list_base_directories(file, settings)
        if not (isinstance(entries, list) and all(isinstance(entry, str) for entry in entries)):
            raise UserError(f"'{file}': '{key}' must be a path or a list of paths, not {value}.")
        if split == "train" or not _is_split_omitted(split, entries, base_directories):
            splits[split] = partial(_read_entries, file, metadata, entries, base_directories)
    return dict(splits) or _find_splits_without_yaml(file.parent)


def _is_split_omitted(split: str, entries: list[str], base_directories: list[Path]) -> bool:
    """Returns whether `split` is empty or absent. Exporters such as Roboflow list all three splits regardless."""
    existing_paths = [path for entry in entries for path in _find_existing_paths(entry, *base_directories)]
    if not existing_paths:
        return split == "test" or entries[0].startswith("../")
    return not any(
        list_files(path, IMAGE_SUFFIXES) if path.is_dir() else path.stat().st_size for path in existing_paths
    )


def _find_splits_without_yaml(path: Path) -> Splits:
    """Finds splits that no data.yaml lists: a single split's directory, or an export with a class list."""
    ancestors = [Path(os.path.abspath(path)), *Path(os.path.abspath(path)).parents[:2]]
    yaml_files = next(filter(None, map(_find_yaml_files, ancestors)), None)
    class_list_files = (
        list_files(path, CLASS_LIST_SUFFIXES) or list_files(ancestors[1], CLASS_LIST_SUFFIXES, max_depth=1)
        if not yaml_files
        else []
    )
    if not (yaml_files or class_list_files):
        return {}
    # Directories without label files are skipped: they may contain unrelated images, such as earlier predictions.
    images = list_files(path, IMAGE_SUFFIXES)
    label_files = {directory: find_label_files(directory) for directory in {image.parent for image in images}}
    labelled_directories = {image.parent for image in images if image.stem in label_files[image.parent]}
    if not labelled_directories:
        return {}
    metadata = _read_yaml(yaml_files[0])[1] if yaml_files else _read_class_lists(class_list_files)
    if split_lists := _find_darknet_lists(path, images):
        return {split: partial(_read_darknet_list, path, metadata, file) for split, file in split_lists.items()}
    groups = group_by_split([image for image in images if image.parent in labelled_directories], path)
    return {
        split: partial(read_labels, path, metadata, split_images, require_images=True)
        for split, split_images in groups.items()
    }


def _find_darknet_lists(root: Path, images: list[Path]) -> dict[str, Path]:
    """Returns the split lists that obj.data specifies or, failing that, files such as train.txt."""
    split_lists: dict[str, Path] = {}
    for file in list_files(root, (".data",), max_depth=2)[:1]:
        for _, line in read_numbered_lines(file):
            key, _, value = (part.strip() for part in line.partition("="))
            if key in _SPLIT_KEYS and (existing_paths := _find_existing_paths(value, root, file.parent)):
                split_lists[_SPLIT_KEYS[key]] = existing_paths[0]
    if split_lists.get("val") == split_lists.get("train"):  # Darknet requires the key even without a validation split
        split_lists.pop("val", None)
    is_label_file = any(image.parent == root and image.stem.lower() == "train" for image in images)
    return split_lists if "train" in split_lists or is_label_file else find_split_lists(root)


def _read_darknet_list(root: Path, metadata: ExportMetadata, list_file: Path) -> Labels:
    metadata = replace(metadata, files=[*metadata.files, list_file])
    return read_labels(root, metadata, sorted(_read_image_list(list_file, root)), require_images=False)


def _read_class_lists(files: list[Path]) -> ExportMetadata:
    class_lists = [[line for _, line in read_numbered_lines(file)] for file in files]
    names = max(class_lists, key=len, default=[])
    if any(class_list != names[: len(class_list)] for class_list in class_lists):
        raise UserError(f"{', '.join(map(str, files))} assign conflicting class ids. Pass each directory separately.")
    # Label Studio writes the class ids in notes.json, regardless of the order in classes.txt.
    if (notes_file := files[0].with_name("notes.json")).is_file():
        with report_parse_errors(notes_file):
            if categories := json.loads(notes_file.read_bytes()).get("categories"):
                return ExportMetadata(
                    _index_classes({item["id"]: item["name"] for item in categories}), [*files, notes_file]
                )
    return ExportMetadata(_index_classes(names), files)


def _find_yaml_files(directory: Path) -> list[Path]:
    files = list_files(directory, (".yaml", ".yml"), max_depth=1)
    files = [file for file in files if re.search(rb"\b(names|nc)[\"']?\s*:", file.read_bytes())]
    return [file for file in files if file.stem == "data"] or files


def _read_yaml(file: Path) -> tuple[dict[str, Any], ExportMetadata]:
    with report_parse_errors(file):
        settings = yaml.load(file.read_bytes(), yaml.BaseLoader)  # strings only: a class may be named "no" or "01"
        class_count = int(settings.get("nc") or 0)
        if "names" not in settings and 0 < class_count <= 100_000:  # default names, as in Ultralytics
            settings["names"] = [f"class_{index}" for index in range(class_count)]
        if isinstance(settings["names"], str) or class_count not in (0, len(settings["names"])):
            raise ValueError(
                "'names' must be a list of class names whose length equals 'nc'; "
                f"got nc {settings.get('nc')} and names {settings['names']!r:.200}"
            )
        return settings, ExportMetadata(_index_classes(settings["names"]), [file], "kpt_shape" in settings)


def _index_classes(names: dict[Any, Any] | list[Any]) -> dict[Id, str]:
    return {
        int(id_): normalise_class_name(name)
        for id_, name in (names.items() if isinstance(names, dict) else enumerate(names))
    }


def _list_base_directories(file: Path, settings: dict[str, Any]) -> list[Path]:
    return [file.parent / str(settings.get("path", "")), file.parent]


def _find_existing_paths(raw_path: str, *directories: Path) -> list[Path]:
    """Returns at most one match for `raw_path`. Leading components may be dropped, except the split directory."""
    last_parts = Path(raw_path.replace("\\", "/")).parts[-3:]  # ignores ancestors such as yolo_training
    split = infer_split("/".join(part for part in last_parts if re.fullmatch(r"[a-zA-Z]+\d*", part)))
    exact_paths = [directory / raw_path.replace("\\", "/") for directory in directories]
    suffix_paths = [
        directory / suffix
        for suffix in list_path_suffixes(raw_path)
        if split in ("all", infer_split(suffix))
        for directory in directories
    ]
    # Roboflow prefixes its paths with a spurious "../".
    candidates = [*suffix_paths, *exact_paths] if raw_path.startswith("..") else [*exact_paths, *suffix_paths]
    return list(islice(filter(Path.exists, candidates), 1))


def _resolve_path(raw_path: str, *directories: Path) -> Path:
    if not (existing_paths := _find_existing_paths(raw_path, *directories)):
        raise ValueError(f"'{raw_path}' does not exist, either at that path or in {directories[-1]}/")
    return existing_paths[0]


def _read_image_list(list_file: Path, root: Path) -> list[Path]:
    images = []
    for line_number, line in read_numbered_lines(list_file):
        with report_parse_errors(list_file, f"line {line_number}"):
            images.append(_resolve_path(line, list_file.parent, root))
    return images


def _read_entries(file: Path, metadata: ExportMetadata, entries: list[str], base_directories: list[Path]) -> Labels:
    """Reads `entries`, each of which is an image directory, an image, or a text file that lists images."""
    with report_parse_errors(file):
        paths = [_resolve_path(entry, *base_directories) for entry in entries]
    images, image_lists = [], []
    for path in paths:
        if path.is_dir():
            images += list_files(path, IMAGE_SUFFIXES)
        elif path.name.lower().endswith(IMAGE_SUFFIXES):
            images.append(path)
        else:
            images += _read_image_list(path, file.parent)
            image_lists.append(path)
    metadata = replace(metadata, files=[*metadata.files, *image_lists])
    return read_labels(file.parent, metadata, images, require_images=all(path.is_dir() for path in paths))
