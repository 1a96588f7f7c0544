"""Derives a run's input size, length and evaluation period from its data."""

import logging
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from detectron2.config import CfgNode

from ..data.dataset import DetectionDataset

logger = logging.getLogger(__name__)

INPUT_SIZE_KEYS = ("INPUT.MIN_SIZE_TRAIN", "INPUT.MIN_SIZE_TEST", "INPUT.MAX_SIZE_TRAIN", "INPUT.MAX_SIZE_TEST")
_SIDE_MULTIPLE = 32
_SMALL_OBJECT_QUANTILE = 0.1
_MIN_EVAL_PERIOD = 100
_TRAINING_IMAGES_PER_VALIDATION_IMAGE = 3  # between evaluations, so that they take about a tenth of the time


def _get_tile_sizes(cfg: CfgNode, dataset: DetectionDataset) -> np.ndarray:
    return dataset.sizes.clip(max=cfg.INPUT.TILE_SIZE) if cfg.INPUT.TILE_SIZE else dataset.sizes


def _compute_input_sizes(cfg: CfgNode, dataset: DetectionDataset, side: float, max_side: float) -> np.ndarray:
    """Returns each image's (height, width) after resizing its short side to `side`, or a tile's."""
    sizes = _get_tile_sizes(cfg, dataset)
    if cfg.INPUT.SQUARE and side:
        return np.full(sizes.shape, side)
    scales = np.minimum(side / sizes.min(1), max_side / sizes.max(1))[:, None]
    return sizes * (scales if side else 1)


def compute_small_object_size(cfg: CfgNode, datasets: Sequence[DetectionDataset]) -> float:
    """Returns the size, in pixels of the test input, that a tenth of the objects fall below."""
    sizes = []
    for dataset in datasets:
        scales = _compute_input_sizes(cfg, dataset, cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST)
        scales = scales / _get_tile_sizes(cfg, dataset)
        sizes.append(np.sqrt(dataset.boxes[:, 2:].prod(1) * scales.prod(1)[dataset.image_indices])[~dataset.crowd])
    return (
        float(np.quantile(all_sizes, _SMALL_OBJECT_QUANTILE)) if len(all_sizes := np.concatenate(sizes)) else math.inf
    )


def derive_input_sizes(cfg: CfgNode, datasets: Sequence[DetectionDataset]) -> dict[str, Any]:
    """Returns the sizes that INPUT.AUTO_SIZE selects. Assigning the result disables INPUT.AUTO_SIZE."""
    settings = cfg.INPUT
    if not settings.AUTO_SIZE.OBJECT_SIZE:
        return {}
    object_size = compute_small_object_size(cfg, datasets)
    scale = float(np.clip(settings.AUTO_SIZE.OBJECT_SIZE / object_size, *settings.AUTO_SIZE.SCALES))

    def scale_side(side: int) -> int:
        return side if scale == 1 or not side else _SIDE_MULTIPLE * max(1, round(side * scale / _SIDE_MULTIPLE))

    logger.info(
        f"A tenth of the objects are below {object_size:.0f} pixels at INPUT.MIN_SIZE_TEST {settings.MIN_SIZE_TEST}; "
        f"INPUT.AUTO_SIZE selects {scale_side(settings.MIN_SIZE_TEST)}."
    )
    sides = {f"INPUT.{key}": scale_side(settings[key]) for key in ("MIN_SIZE_TEST", "MAX_SIZE_TEST", "MAX_SIZE_TRAIN")}
    return sides | {"INPUT.MIN_SIZE_TRAIN": tuple(dict.fromkeys(map(scale_side, settings.MIN_SIZE_TRAIN)))}


def convert_epochs_to_steps(cfg: CfgNode, datasets: Sequence[DetectionDataset]) -> dict[str, Any]:
    """Converts SOLVER.EPOCHS and SOLVER.DROP_EPOCHS to step settings. Assigning the result resets those two keys."""
    settings: dict[str, Any] = {}
    solver, keep_empty = cfg.SOLVER, not cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS
    steps_per_epoch = sum(int((dataset.has_objects | keep_empty).sum()) for dataset in datasets) / solver.IMS_PER_BATCH
    if solver.EPOCHS > 0:
        step_count = max(solver.EPOCHS * steps_per_epoch, solver.MIN_ITER)
        if solver.MAX_MEGAPIXELS:
            side, max_side = float(np.mean(cfg.INPUT.MIN_SIZE_TRAIN)), cfg.INPUT.MAX_SIZE_TRAIN
            sizes = np.concatenate([_compute_input_sizes(cfg, dataset, side, max_side) for dataset in datasets])
            step_count = min(step_count, 1e6 * solver.MAX_MEGAPIXELS / (solver.IMS_PER_BATCH * sizes.prod(1).mean()))
        settings["SOLVER.MAX_ITER"] = math.ceil(step_count)
    if solver.DROP_EPOCHS:
        settings["SOLVER.STEPS"] = tuple(math.ceil(epoch * steps_per_epoch) for epoch in solver.DROP_EPOCHS)
    return settings


def derive_evaluation_period(cfg: CfgNode, datasets: Sequence[DetectionDataset]) -> dict[str, Any]:
    """Returns the period that gives TEST.EVAL_COUNT evaluations on `datasets`, or fewer if they would dominate."""
    if not cfg.TEST.EVAL_COUNT:
        return {}
    image_count = sum(map(len, datasets)) * (2 if cfg.SOLVER.EMA.ENABLED else 1)
    min_period = max(_MIN_EVAL_PERIOD, _TRAINING_IMAGES_PER_VALIDATION_IMAGE * image_count / cfg.SOLVER.IMS_PER_BATCH)
    count = max(1, min(cfg.TEST.EVAL_COUNT, int(cfg.SOLVER.MAX_ITER / min_period)))
    period = math.ceil(cfg.SOLVER.MAX_ITER / count)
    return {"TEST.EVAL_PERIOD": min(period, cfg.TEST.EVAL_PERIOD or period)}
