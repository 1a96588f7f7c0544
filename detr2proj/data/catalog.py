"""Resolves the data set names in a config (paths or names registered with Detectron2) to validated data sets."""

import logging
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog
from detectron2.utils import comm

from ..errors import UserError
from ..garbage_collection import pause_garbage_collection
from ..modeling.validation import has_mask_head, uses_cameras
from .dataset import DetectionDataset
from .formats import detect_format
from .formats.labels import Splits
from .multi_view.nuscenes import MultiViewDataset, NuScenesSource
from .multi_view.tables import list_table_directories
from .registered import read_registered
from .splits import SplitHistory, choose_hold_out, find_shared_images
from .validation import validate_labels

logger = logging.getLogger(__name__)

_CHECKED_IMAGE_COUNT = 2000  # per data set; decoding all of COCO's panoptic PNG files would take half an hour


def open_run_datasets(
    cfg: CfgNode, train_names: Sequence[str], history: SplitHistory
) -> tuple[list[DetectionDataset], dict[str, DetectionDataset]]:
    """Returns the data sets in `train_names`, and DATASETS.TEST by name. Rank 0 reads and broadcasts them."""
    image_source = partial(DataSource, apply_exif=cfg.INPUT.APPLY_EXIF, with_masks=has_mask_head(cfg))
    get_source: Callable[[str], Any] = cache(NuScenesSource if uses_cameras(cfg) else image_source)

    def open_dataset(name: str, role: str) -> DetectionDataset:
        has_both_roles = name in cfg.DATASETS.TRAIN and name in cfg.DATASETS.TEST
        dataset = get_source(name).open_dataset(role, cfg.DATASETS.HOLD_OUT if has_both_roles else 0.0, history)
        return _apply_class_map(dataset, cfg.DATASETS.CLASS_MAP)

    result: object = None
    if comm.is_main_process():
        try:
            train_datasets = [open_dataset(name, "train") for name in train_names]
            validation_datasets = {name: open_dataset(name, "val") for name in cfg.DATASETS.TEST}
            for dataset in (*train_datasets, *validation_datasets.values()) if train_names else ():
                dataset.check_masks(_CHECKED_IMAGE_COUNT)  # a later error would interrupt training
            result = train_datasets, validation_datasets
        except UserError as error:
            result = error
    if isinstance(received := comm.all_gather(result)[0], UserError):
        raise received
    return received


def _apply_class_map(dataset: DetectionDataset, pairs: Sequence[str]) -> DetectionDataset:
    new_names = {old.strip(): new.strip() for old, _, new in (pair.rpartition("=") for pair in pairs)}
    if not new_names:
        return dataset
    if isinstance(dataset, MultiViewDataset):
        raise UserError("DATASETS.CLASS_MAP must be empty for nuScenes, whose metric defines the classes.")
    if len(new_names) < len(pairs):
        raise UserError(f"DATASETS.CLASS_MAP {list(pairs)} gives a class more than one new name.")
    if unknown_names := [name for name in new_names if name not in dataset.class_names]:
        logger.warning(f"DATASETS.CLASS_MAP renames {unknown_names}, which '{dataset.name}' lacks.")
    if not (renamed := dataset.rename_classes(new_names)).classes:
        raise UserError(f"DATASETS.CLASS_MAP {list(pairs)} removes every class of '{dataset.name}'.")
    return renamed


class DataSource:
    """A path, or a name registered with Detectron2. Each of its splits is read and validated at most once."""

    def __init__(self, name: str, apply_exif: bool = True, with_masks: bool = False) -> None:
        self.name, self.apply_exif, self.with_masks = name, apply_exif, with_masks
        self.format_name, self.splits = _list_splits(name)
        self._datasets: dict[str, DetectionDataset] = {}

    def open_split(self, split: str) -> DetectionDataset:
        if split not in self._datasets:
            with pause_garbage_collection():  # the collector would repeatedly traverse millions of records
                dataset = validate_labels(self.splits[split](), self.apply_exif, self.with_masks)
            self._datasets[split] = dataset
            counts = f"{len(dataset)} images, {len(dataset.boxes)} objects, {len(dataset.classes)} classes"
            notes = "".join(f"\n  {note}: {count}" for note, count in dataset.notes.items())
            logger.info(f"'{dataset.name}' ({self.format_name}, {split}): {counts}.{notes}")
        return self._datasets[split]

    def open_dataset(
        self, role: str = "train", hold_out: float = 0.0, history: SplitHistory | None = None
    ) -> DetectionDataset:
        """Opens the split for `role`: "train" or "val". Without a validation split, holds out a `hold_out` fraction."""
        history = history or SplitHistory()
        dataset = self._select_split(role, hold_out, history)
        if history.by_permutation and role == "train":
            return dataset
        if removed_count := len(dataset.boxes) - len((dataset := dataset.drop_repeated_objects()).boxes):
            logger.info(f"'{dataset.name}' has {removed_count} duplicate objects, which are dropped.")
        return dataset

    def _select_split(self, role: str, hold_out: float, history: SplitHistory) -> DetectionDataset:
        name, splits = self.name, self.splits
        if role == "val" and "val" in splits and (len(splits) > 1 or not hold_out):
            return self.open_split("val")
        primary_split = next(split for split in ("train", "all", "val", "test") if split in splits)
        if primary_split in ("val", "test") and len(splits) > 1:
            raise UserError(f"'{name}' has no training split, only {' and '.join(splits)}.")
        if role == "val" and not hold_out and len(splits) > 1:
            raise UserError(
                f"'{name}' has no validation split, only {' and '.join(splits)}. Pass the split to evaluate as "
                "--val-data, or pass the export only as --train-data to evaluate on its held-out images."
            )
        if role == "train" and "test" in splits and primary_split != "test":
            logger.info(f"'{name}' has a test split, which is not used.")
        if role == "train" and primary_split == "train" and "all" in splits:
            logger.warning(
                f"'{name}' also has labels outside its named splits. They are not used; check-data lists them."
            )
        dataset = self.open_split(primary_split)
        if role == "val" and not hold_out:
            return _exclude_training_images(dataset, history)
        if not hold_out or ("val" in splits and primary_split != "val"):
            return dataset

        held_out = choose_hold_out(dataset, hold_out, history)
        if role == "val":
            logger.info(f"'{name}' has no validation split: holding out {held_out.sum()} of its {len(dataset)} images.")
        return dataset.select_images(held_out if role == "val" else ~held_out)


def _exclude_training_images(dataset: DetectionDataset, history: SplitHistory) -> DetectionDataset:
    """Removes the model's training images from `dataset` if it also contains images that the model held out."""
    training_mask = find_shared_images(dataset, history.training)
    if not (training_mask.any() and (find_shared_images(dataset, history.held_out) & ~training_mask).any()):
        return dataset
    logger.info(
        f"The model was trained on {training_mask.sum()} images of '{dataset.name}'. "
        f"The other {(~training_mask).sum()} images are evaluated."
    )
    return dataset.select_images(~training_mask)


def _list_splits(name: str) -> tuple[str, Splits]:
    """Returns the format name and the splits of the data set `name`."""
    if name in DatasetCatalog:
        return "registered", {"all": partial(read_registered, name)}
    if not (path := Path(name).expanduser()).exists():
        raise UserError(
            f"The data set '{name}' is neither a path nor a name registered with Detectron2. "
            "Pass an export directory or an annotation file to --train-data and --val-data."
        )
    if list_table_directories(path):
        raise UserError(f"'{name}' has nuScenes' tables, which need a 3D config such as ease_petr_r50.")
    return detect_format(path)
