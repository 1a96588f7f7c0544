"""Resolves a data set's file paths, which were often recorded on another machine."""

import math
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Sequence
from pathlib import Path

from ..images import IMAGE_SUFFIXES
from .labels import Labels, read_numbered_lines

_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLITS |= dict.fromkeys(["val", "valid", "validation"], "val")
_GENERIC_WORDS = {"annotation", "annotations", "coco", "data", "dataset", "instances", "json", "obj", "set", "split"}
_GENERIC_WORDS |= {"image", "images", "img", "imgs", "label", "labels", "txt", "voc", "xml", "yolo"}


def list_files(
    directory: Path, suffixes: tuple[str, ...], max_depth: float = math.inf, _ancestors: tuple[Path, ...] = ()
) -> list[Path]:
    """Returns sorted files, excluding hidden entries and __MACOSX. Follows symbolic links, except for cycles."""
    files: list[Path] = []
    if (real_path := directory.resolve()) in _ancestors:
        return files
    for entry in sorted(os.scandir(directory), key=lambda entry: entry.name):
        if entry.name.startswith((".", "__MACOSX")):
            continue
        if entry.is_dir():
            files += list_files(Path(entry), suffixes, max_depth - 1, (*_ancestors, real_path)) if max_depth > 1 else []
        elif entry.name.lower().endswith(suffixes):
            files.append(Path(entry))
    return files


def _parse_split_name(name: str) -> tuple[str, tuple[str, ...]]:
    """Returns the last split keyword in `name` ("train", "val" or "test"; else "all") and the non-generic words."""
    words = re.findall(r"[^\W\d_]+", name.lower())
    split = next((_SPLITS[word] for word in reversed(words) if word in _SPLITS), "all")
    return split, tuple(word for word in words if word not in _SPLITS and word not in _GENERIC_WORDS)


def infer_split(path: Path | str, paired_words: Container[tuple[str, ...]] = ()) -> str:
    """Returns the split of the last component of `path` that names one and has no other words or `paired_words`."""
    names = map(_parse_split_name, reversed(Path(path).parts))
    return next((split for split, words in names if split != "all" and (not words or words in paired_words)), "all")


def group_by_split(files: Sequence[Path], root: Path, by_file_name: bool = False) -> dict[str, list[Path]]:
    """Groups `files` by the split that their path names.

    `cats_train/` next to `cats_val/` names a split, as does `my_val/` next to `train/`; `test_tube/` does not.
    """
    paths = [file if by_file_name else file.parent for file in files]
    relative_paths = {path: path.relative_to(root) for path in set(paths)}
    names = {_parse_split_name(part) for path in relative_paths.values() for part in path.parts}
    split_counts = Counter(words for split, words in names if split != "all")
    paired_words = {words for words, count in split_counts.items() if count > 1 or ("train", ()) in names}
    splits, groups = (
        {path: infer_split(relative_paths[path], paired_words) for path in relative_paths},
        defaultdict(list),
    )
    for file, path in zip(files, paths, strict=True):
        groups[splits[path]].append(file)
    if groups.keys() == {"train", "all"} and not by_file_name:  # one directory per class, and a class called "train"
        return {"all": list(files)}
    return dict(groups)


def find_split_lists(directory: Path) -> dict[str, Path]:
    """Finds split lists such as train.txt and valid.txt. trainval.txt is used only if train.txt is absent."""
    files_by_stem = {file.stem.lower(): file for file in list_files(directory, (".txt",), max_depth=1)}
    files_by_stem = {name: file for name, file in files_by_stem.items() if name in (*_SPLITS, "trainval")}
    files_by_stem = {name: file for name, file in files_by_stem.items() if name == "train" or read_numbered_lines(file)}
    split_lists = {_SPLITS[name]: file for name, file in files_by_stem.items() if name in _SPLITS}
    if "train" not in split_lists and "trainval" in files_by_stem:
        return {split: file for split, file in split_lists.items() if split == "test"} | {
            "train": files_by_stem["trainval"]
        }
    return split_lists if "train" in split_lists else {}


def list_path_suffixes(raw_path: str) -> Iterator[str]:
    """Yields `a/b/c`, `b/c` and `c` for `a/b/c`: the candidate relative paths after a directory has moved."""
    parts = [part for part in raw_path.replace("\\", "/").split("/") if part not in ("", ".", "..")]
    return ("/".join(parts[start:]) for start in range(len(parts)))


def _normalise_file_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


class ImageFinder:
    """Searches `directories` in order for the exact path, and then case-insensitively for each path suffix."""

    def __init__(self, directories: Sequence[Path], labels: Labels) -> None:
        self.directories = [str(directory) for directory in dict.fromkeys(directories) if directory.is_dir()]
        self.labels = labels
        self._listings: dict[str, dict[str, list[str]]] = {}
        self._raw_path_by_file: dict[str, str] = {}

    def _find_similar_files(self, path: str) -> list[str]:
        """Returns the images whose name or stem equals the file name of `path`, ignoring case and Unicode form."""
        directory, name = os.path.split(path)
        if directory not in self._listings:
            listing = self._listings[directory] = defaultdict(list)
            for file_name in sorted(os.listdir(directory or ".")) if os.path.isdir(directory or ".") else ():
                if file_name.lower().endswith(IMAGE_SUFFIXES):
                    for key in (file_name, os.path.splitext(file_name)[0]):
                        listing[_normalise_file_name(key)].append(os.path.join(directory, file_name))
        return self._listings[directory].get(_normalise_file_name(name), [])

    def _resolve_path(self, raw_path: str) -> str | None:
        for directory in self.directories:
            if os.path.isfile(path := os.path.join(directory, raw_path.replace("\\", "/"))):
                return path
        for path in (
            os.path.join(directory, suffix) for suffix in list_path_suffixes(raw_path) for directory in self.directories
        ):
            if len(matches := self._find_similar_files(path)) > 1:
                raise ValueError(f"the image '{raw_path}' is ambiguous: it matches {matches}")
            if matches:
                return matches[0]
        return None

    def find_image(self, *names: str) -> str:
        """Returns the path of the first of `names` that resolves to an image. Raises `ValueError` if none does."""
        for raw_path in filter(None, names):
            if path := self._resolve_path(raw_path):
                if self._raw_path_by_file.setdefault(path, raw_path) != raw_path:
                    raise ValueError(
                        f"both '{raw_path}' and '{self._raw_path_by_file[path]}' resolve to the image '{path}'"
                    )
                if not path.endswith(raw_path) and raw_path.lower().endswith(IMAGE_SUFFIXES):
                    self.labels.notes["image paths corrected (Windows, moved, or in another letter case)"] += 1
                return path
        raise ValueError(
            f"the image '{names[0]}' is not in {' or '.join(f'{directory}/' for directory in self.directories)}"
        )


def list_image_directories(label_directory: Path) -> list[Path]:
    """Returns the candidate image directories for the label files in `label_directory`, most specific first."""
    directory, names = Path(os.path.abspath(label_directory)), ("images", "JPEGImages", "Images", "imgs", "img", "data")
    parts, children = list(directory.parts), [label_directory / name for name in names]
    for index in reversed(range(len(parts))[-3:]):  # Annotations/train/ corresponds to images/train/
        if parts[index].lower() in ("annotations", "annotation", "labels", "xml", "xmls", "json"):
            siblings = [Path(*parts[:index], name, *parts[index + 1 :]) for name in (*names, "")]
            return [label_directory, *siblings, *children]
    return [label_directory, *children]
