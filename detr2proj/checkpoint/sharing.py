"""Writes a copy of a checkpoint that reveals nothing about the machine or the images that it was trained on."""

from pathlib import Path

import torch
import yaml

from ..errors import UserError
from .files import open_atomic_writer
from .weights import read_detector

_SHARED_KEYS = ("format_version", "model", "class_names", "threshold")


def write_shared_checkpoint(source: str, path: Path) -> None:
    """Copies the weights, settings, class names and threshold of `source` to `path`, which must not exist."""
    if path.exists():
        raise UserError(f"'{path}' exists. Choose another output file.")
    if not (contents := read_detector(source).contents):
        raise UserError(f"'{source}' is not a detr2proj checkpoint.")
    config = yaml.safe_load(contents["config"])
    config["OUTPUT_DIR"], config["MODEL"]["WEIGHTS"] = "output", ""
    config["DATASETS"] |= {"TRAIN": [], "TEST": [], "HOLD_OUT": 0.0, "CLASS_MAP": []}
    shared = {key: contents[key] for key in _SHARED_KEYS if key in contents} | {"config": yaml.safe_dump(config)}
    path.parent.mkdir(parents=True, exist_ok=True)
    with open_atomic_writer(path) as file:
        torch.save(shared, file)
