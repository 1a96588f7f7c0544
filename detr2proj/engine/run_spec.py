"""Resolves a config once per run: opens the data sets, derives the remaining settings, and freezes a copy."""

import logging
import math
import secrets
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.utils import comm

from ..checkpoint import Weights, read_detector, read_weights
from ..checkpoint.settings import copy_architecture_settings, merge_checkpoint_config
from ..config_loader import assign_settings
from ..config_validation import validate_config
from ..data.catalog import open_run_datasets
from ..data.dataset import DetectionDataset
from ..data.splits import SplitHistory
from ..errors import UserError
from ..modeling.backbones.timm_backbone import get_timm_normalisation
from .data_scaling import INPUT_SIZE_KEYS, convert_epochs_to_steps, derive_evaluation_period, derive_input_sizes
from .evaluation.coco import COCO_MAX_DETECTIONS, compute_detection_limit
from .resume import check_resume_compatibility, read_last_checkpoint, read_split_history

logger = logging.getLogger(__name__)

_CUDA_SIZE_MULTIPLE = 64
_IMAGENET_NORMALISATION = [123.675, 116.28, 103.53], [58.395, 57.12, 57.375]  # as in base_r50.yaml

Settings = dict[str, Any]


@dataclass(frozen=True)
class RunSpec:
    cfg: CfgNode  # frozen
    train_datasets: list[DetectionDataset]  # with their annotation files' class order, which the data checksum covers
    validation_datasets: dict[str, DetectionDataset]  # by name, with the model's class order
    history: SplitHistory  # includes this run's images
    weights: Weights | None  # the weights to initialise from, resume from or evaluate
    is_resumed: bool = False


def resolve_run(cfg: CfgNode, *, training: bool, resume: bool = False, explicit_keys: Collection[str] = ()) -> RunSpec:
    """Returns a `RunSpec` with a frozen copy of `cfg`. Derived values never replace the user's `explicit_keys`."""
    cfg = cfg.clone()
    cfg.defrost()
    checkpoint = read_last_checkpoint(Path(cfg.OUTPUT_DIR)) if resume else None
    if len(set(comm.all_gather(checkpoint and checkpoint.contents.get("iteration")))) > 1:
        raise UserError(
            f"The processes read different checkpoints. OUTPUT_DIR '{cfg.OUTPUT_DIR}' must be on shared storage."
        )
    spec = (_resolve_training if training else _resolve_evaluation)(cfg, checkpoint, explicit_keys)
    cfg.freeze()
    return spec


def _resolve_training(cfg: CfgNode, checkpoint: Weights | None, explicit_keys: Collection[str]) -> RunSpec:
    validate_config(cfg)
    if not cfg.DATASETS.TRAIN or (cfg.SOLVER.MAX_ITER < 1 and cfg.SOLVER.EPOCHS <= 0):
        raise UserError(
            "Training requires a non-empty DATASETS.TRAIN, and SOLVER.MAX_ITER or SOLVER.EPOCHS above 0; got "
            f"DATASETS.TRAIN {cfg.DATASETS.TRAIN}, SOLVER.MAX_ITER {cfg.SOLVER.MAX_ITER} "
            f"and SOLVER.EPOCHS {cfg.SOLVER.EPOCHS}."
        )
    if cfg.SOLVER.IMS_PER_BATCH < 1 or cfg.SOLVER.IMS_PER_BATCH % comm.get_world_size():
        raise UserError(
            f"SOLVER.IMS_PER_BATCH must be a positive multiple of the process count ({comm.get_world_size()}), "
            f"got {cfg.SOLVER.IMS_PER_BATCH}."
        )
    weights = checkpoint or (read_weights(cfg.MODEL.WEIGHTS) if cfg.MODEL.WEIGHTS else None)
    if weights is not None:
        copy_architecture_settings(cfg, weights, explicit_keys)
    if checkpoint is None:
        history = read_split_history(cfg, weights, cfg.DATASETS.TRAIN) if weights else SplitHistory()
    elif "split" in checkpoint.contents:
        history = SplitHistory.from_state(checkpoint.contents["split"])
    else:
        history = SplitHistory(by_permutation=True)
    train_datasets, validation_datasets = open_run_datasets(cfg, cfg.DATASETS.TRAIN, history)

    # A rare class may occur only in the validation split of a training data source.
    same_source_datasets = [dataset for name, dataset in validation_datasets.items() if name in cfg.DATASETS.TRAIN]
    class_names = [
        *dict.fromkeys(name for dataset in (*train_datasets, *same_source_datasets) for name in dataset.class_names)
    ]
    if checkpoint is None:
        assign_settings(cfg, derive_input_sizes(cfg, train_datasets))
    elif cfg.INPUT.AUTO_SIZE.OBJECT_SIZE:  # a resumed run keeps the sizes that it derived
        assign_settings(cfg, {key: value for key, value in checkpoint.settings.items() if key in INPUT_SIZE_KEYS})
    settings = _derive_dataset_settings(cfg, class_names, [*train_datasets, *validation_datasets.values()])
    settings |= _derive_query_count(cfg, train_datasets) | convert_epochs_to_steps(cfg, train_datasets)
    settings |= _derive_input_settings(cfg, checkpoint)
    if not {"MODEL.PIXEL_MEAN", "MODEL.PIXEL_STD"} & set(explicit_keys):
        settings |= _derive_normalisation(cfg, weights)
    assign_settings(cfg, settings)
    assign_settings(cfg, derive_evaluation_period(cfg, [*validation_datasets.values()]))
    if checkpoint is not None:
        check_resume_compatibility(cfg, checkpoint, train_datasets)

    history = history.add_datasets(train_datasets, same_source_datasets if cfg.DATASETS.HOLD_OUT else [])
    validation_datasets = _apply_model_classes(cfg, validation_datasets)
    return RunSpec(cfg, train_datasets, validation_datasets, history, weights, is_resumed=checkpoint is not None)


def _resolve_evaluation(cfg: CfgNode, checkpoint: Weights | None, explicit_keys: Collection[str]) -> RunSpec:
    if not cfg.DATASETS.TEST:
        raise UserError("DATASETS.TEST is empty. Pass --val-data PATH or set DATASETS.TEST.")
    weights = merge_checkpoint_config(cfg, checkpoint or read_detector(cfg.MODEL.WEIGHTS), explicit_keys)
    validate_config(cfg)
    return RunSpec(cfg, [], *open_validation_datasets(cfg, weights), weights)


def open_validation_datasets(cfg: CfgNode, weights: Weights) -> tuple[dict[str, DetectionDataset], SplitHistory]:
    """Opens DATASETS.TEST with the classes and the split of `weights`, and stores the derived settings in `cfg`."""
    history = read_split_history(cfg, weights, cfg.DATASETS.TEST, strict=True)
    _, datasets = open_run_datasets(cfg, (), history)
    class_names = weights.class_names or datasets[cfg.DATASETS.TEST[0]].class_names
    assign_settings(cfg, _derive_dataset_settings(cfg, class_names, [*datasets.values()]))
    return _apply_model_classes(cfg, datasets), history


def _apply_model_classes(cfg: CfgNode, datasets: dict[str, DetectionDataset]) -> dict[str, DetectionDataset]:
    """Returns `datasets` with the class order and the stuff classes of `cfg`."""
    class_names, stuff_names = cfg.MODEL.DETR.CLASS_NAMES, frozenset(cfg.MODEL.DETR.STUFF_CLASSES)
    return {
        name: replace(dataset.remap_classes(class_names), stuff_names=stuff_names) for name, dataset in datasets.items()
    }


def _derive_dataset_settings(
    cfg: CfgNode, class_names: Sequence[str], datasets: Sequence[DetectionDataset]
) -> Settings:
    settings: Settings = {"MODEL.DETR.CLASS_NAMES": list(class_names), "MODEL.DETR.NUM_CLASSES": len(class_names)}
    stuff_names = {name for dataset in datasets for name in dataset.stuff_names} | set(cfg.MODEL.DETR.STUFF_CLASSES)
    settings["MODEL.DETR.STUFF_CLASSES"] = [name for name in class_names if name in stuff_names]
    densest = max(datasets, key=lambda dataset: dataset.max_object_count)
    if (limit := compute_detection_limit(densest)) > COCO_MAX_DETECTIONS:
        settings["TEST.DETECTIONS_PER_IMAGE"] = max(cfg.TEST.DETECTIONS_PER_IMAGE, limit)
        logger.info(
            f"An image in '{densest.name}' has {densest.max_object_count} objects, "
            f"so TEST.DETECTIONS_PER_IMAGE is set to at least {limit}."
        )
    return settings


def _derive_query_count(cfg: CfgNode, datasets: Sequence[DetectionDataset]) -> Settings:
    queries, max_object_count = cfg.MODEL.DETR.QUERIES, max(dataset.max_object_count for dataset in datasets)
    if not queries.GROW or max_object_count <= 0.8 * queries.NUM:
        return {}
    query_count = math.ceil(1.5 * max_object_count)
    logger.info(f"An image has {max_object_count} objects, so MODEL.DETR.QUERIES.NUM becomes {query_count}.")
    return {"MODEL.DETR.QUERIES.NUM": query_count, "MODEL.DETR.QUERIES.GROW": True}


def _derive_input_settings(cfg: CfgNode, checkpoint: Weights | None) -> Settings:
    """Derives the seed, size multiple and bit depth if `cfg` leaves them unset. A resumed run keeps its values."""
    stored, settings = checkpoint.settings if checkpoint else {}, {}
    if cfg.SEED < 0:
        settings["SEED"] = stored.get("SEED", 0) if checkpoint else comm.all_gather(secrets.randbits(31))[0]
    if cfg.INPUT.SIZE_MULTIPLE < 0:
        default = _CUDA_SIZE_MULTIPLE if cfg.MODEL.DEVICE.startswith("cuda") and not checkpoint else 0
        if cfg.INPUT.SQUARE and not checkpoint and (default or len(set(cfg.INPUT.MIN_SIZE_TRAIN)) > 1):
            # batches are then sorted by size, and need no padding
            default = math.gcd(*cfg.INPUT.MIN_SIZE_TRAIN) or default
        settings["INPUT.SIZE_MULTIPLE"] = stored.get("INPUT.SIZE_MULTIPLE", default)
    return settings | {"INPUT.BIT_DEPTH": cfg.INPUT.BIT_DEPTH or stored.get("INPUT.BIT_DEPTH", 0)}


def _derive_normalisation(cfg: CfgNode, weights: Weights | None) -> Settings:
    """For a timm backbone, returns its pretraining mean and standard deviation, to replace the base config's."""
    model, keys = cfg.MODEL, ("MODEL.PIXEL_MEAN", "MODEL.PIXEL_STD")
    if model.BACKBONE.NAME != "build_timm_backbone" or (model.PIXEL_MEAN, model.PIXEL_STD) != _IMAGENET_NORMALISATION:
        return {}
    if weights is not None and weights.contents:
        return {key: weights.settings[key] for key in keys}
    return dict(zip(keys, get_timm_normalisation(model.TIMM.NAME) or _IMAGENET_NORMALISATION, strict=True))
