"""Slow checks that only `check-data` runs: decoding every image and listing unused files."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm

from ..errors import UserError
from .dataset import DetectionDataset
from .formats.paths import list_files
from .images import count_pages, read_image

_MAX_LISTED_NAMES = 3  # per directory and suffix


def decode_images(dataset: DetectionDataset) -> tuple[list[str], list[str]]:
    """Returns the error messages of undecodable images, and the multi-page files, of which only page 1 is used."""
    errors, multi_page_files = [], []
    for file in tqdm(dataset.files, "Decoding", unit="image", leave=False, disable=None):
        try:
            read_image(file, shrink_to=64)
            multi_page_files += [file] * (count_pages(file) > 1)
        except UserError as error:
            errors.append(str(error))
    return errors, multi_page_files


def describe_unused_files(root: Path, datasets: Sequence[DetectionDataset]) -> list[str]:
    """Lists the files under `root` that `datasets` do not use, with one line per directory and suffix."""
    used_paths = {os.path.realpath(file) for dataset in datasets for file in {*dataset.files, *dataset.label_files}}
    groups = defaultdict(list)
    for file in list_files(root, ("",)):
        if os.path.realpath(file) not in used_paths:
            groups[file.parent, file.suffix.lower()].append(file.name)
    return [
        f"{len(names)} file(s) in {directory}/: {', '.join(names[:_MAX_LISTED_NAMES])}"
        + ", ..." * (len(names) > _MAX_LISTED_NAMES)
        for (directory, _), names in groups.items()
    ]
