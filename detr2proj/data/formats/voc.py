"""Reads Pascal VOC: one XML file per image. Corner coordinates are used unchanged, with no one-pixel offset."""

import codecs
import math
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from ...errors import UserError
from ..images import IMAGE_SUFFIXES
from .labels import Labels, Splits, read_numbered_lines, report_parse_errors
from .paths import ImageFinder, find_split_lists, group_by_split, list_files, list_image_directories, list_path_suffixes


def find_splits(path: Path) -> Splits:
    if path.is_file():  # a list such as ImageSets/Main/val.txt
        return {"all": partial(read_listed_labels, path)} if path.suffix == ".txt" and _find_root(path) else {}
    files = list_files(path, (".xml",))
    if not any(b"bndbox" in file.read_bytes() for file in files):
        return {}
    directories = sorted(
        {file.parent for file in list_files(path, (".txt",)) if _find_root(file) and file.parent.name != "Segmentation"}
    )
    if len({_find_root(directory / "train.txt") for directory in directories}) > 1:
        raise UserError(f"'{path}' contains several Pascal VOC data sets. Pass the directory of one data set.")
    directories.sort(key=lambda directory: directory.name != "Main")
    if split_lists := next(filter(None, map(find_split_lists, directories)), None):
        return {split: partial(read_listed_labels, file) for split, file in split_lists.items()}
    return {split: partial(_read_labels, path, group) for split, group in group_by_split(files, path).items()}


def _find_root(list_file: Path) -> Path | None:
    """Returns the parent of Annotations/, if `list_file` is in that directory, ImageSets/ or a known subdirectory."""
    directory = list_file.absolute().parent
    if directory.parts[-2:] in (("ImageSets", "Main"), ("ImageSets", "Segmentation")):
        return directory.parents[1]
    root = directory.parent if directory.name == "ImageSets" else directory
    return root if (root / "Annotations").is_dir() else None


def read_listed_labels(list_file: Path, class_names: Sequence[str] = ()) -> Labels:
    """Reads the images in `list_file`. Each line is an image name, with an optional directory and suffix."""
    root, files = _find_root(list_file) or list_file.parent, []
    for _, line in read_numbered_lines(list_file):
        name = line.rpartition(".")[0] if line.lower().endswith((*IMAGE_SUFFIXES, ".xml")) else line
        candidates = [root / "Annotations" / f"{suffix}.xml" for suffix in list_path_suffixes(name)]
        files.append(next(filter(Path.exists, candidates), root / "Annotations" / f"{line}.xml"))
    labels = _read_labels(root, files, str(list_file), class_names)
    labels.metadata_files.append(str(list_file))
    return labels


def _parse_xml(file: Path) -> ElementTree.Element:
    tree = ElementTree.fromstring(file.read_bytes().removeprefix(codecs.BOM_UTF8).lstrip())
    for element in tree.iter():
        element.tag = element.tag.rpartition("}")[2]  # strips the XML namespace
    return tree


def _read_object(element: ElementTree.Element) -> tuple[tuple[float, ...], dict[str, Any]]:
    """Returns the box and the `flags` argument for `Labels.add_object`."""
    flags: dict[str, Any] = {key: element.findtext(key) for key in ("difficult", "ignore")}
    flags |= {item.findtext("name", ""): item.findtext("value") for item in element.findall("attributes/attribute")}
    if element.find("bndbox") is None and element.find("robndbox") is not None:  # roLabelImg; the angle is in radians
        x, y, width, height, angle = (
            float(_get_required_text(element, f"robndbox/{key}")) for key in ("cx", "cy", "w", "h", "angle")
        )
        return (x - width / 2, y - height / 2, width, height), flags | {"rotation": math.degrees(angle)}
    x1, y1, x2, y2 = (float(_get_required_text(element, f"bndbox/{edge}")) for edge in ("xmin", "ymin", "xmax", "ymax"))
    return (x1, y1, x2 - x1, y2 - y1), flags


def _read_mask(element: ElementTree.Element, object_number: int, mask_file: Path) -> Any:
    """Returns the mask parts from Roboflow's <polygon>, or from the palette index `object_number` in `mask_file`."""
    if polygons := element.findall("polygon"):
        return [[child.text for child in polygon if re.fullmatch(r"[xy]\d+", child.tag)] for polygon in polygons]
    return [{"file": str(mask_file), "segment_id": object_number}] if mask_file.is_file() else None


def _get_required_text(element: ElementTree.Element, path: str) -> str:
    if not (text := element.findtext(path, "").strip()):
        raise KeyError(path)
    return text


def _read_labels(root: Path, files: list[Path], name: str = "", class_names: Sequence[str] = ()) -> Labels:
    labels = Labels(name or str(root), "object {}", classes={name: name for name in class_names})
    finders = {
        directory: ImageFinder(list_image_directories(directory), labels)
        for directory in {file.parent for file in files}
    }
    for file in dict.fromkeys(files):
        with report_parse_errors(file):
            tree = _parse_xml(file)
            # The stem of `file` is tried first: <filename> is stale after the image and label file are renamed.
            directory, image_name, full_path = (
                tree.findtext(tag, "").strip() for tag in ("folder", "filename", "path")
            )
            image_file = finders[file.parent].find_image(
                file.stem, image_name, f"../{directory}/{image_name}", full_path
            )
            size = (tree.findtext(f"size/{side}", "").strip() for side in ("height", "width"))
            image_index = labels.add_image(
                image_file, file.relative_to(root).with_suffix("").as_posix(), str(file), *size
            )
        mask_file = file.parent.parent / "SegmentationObject" / f"{file.stem}.png"
        for object_number, element in enumerate(tree.findall("object"), 1):
            with report_parse_errors(file, f"object {object_number}"):
                box, flags = _read_object(element)
                labels.add_object(
                    image_index,
                    labels.get_or_add_label(_get_required_text(element, "name")),
                    box,
                    object_number,
                    flags=flags,
                    mask=_read_mask(element, object_number, mask_file),
                )
    return labels
