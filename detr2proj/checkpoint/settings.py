"""Restores a checkpoint's training config for evaluation, prediction and export."""

import logging
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from ..config_loader import CONFIGS, DERIVING_KEYS, apply_overrides, assign_settings, flatten_settings, load_config
from ..config_validation import list_ignored_keys
from ..errors import UserError
from .weights import Weights, dump_settings

logger = logging.getLogger(__name__)

# These keys depend on the machine and the command, so they are not restored from the checkpoint.
_RUN_TIME_KEYS = re.compile(
    r"MODEL\.(WEIGHTS|SKIP_WEIGHTS|ARCHITECTURE_FROM_WEIGHTS|DEVICE|PRECISION|COMPILE|CUDA_GRAPHS|RECOMPUTE_)|SOLVER\.AMP\.|OUTPUT_DIR"
)
# These keys affect the predictions.
_INFERENCE_KEYS = re.compile(
    r"MODEL\.|INPUT\.(FORMAT|APPLY_EXIF|BIT_DEPTH|SQUARE|TILE_SIZE|VIEWS\.SIZE|M.._SIZE_TEST)|TEST\.DETECTIONS_PER_IMAGE"
)
# These keys are derived from the training data, so a config file rarely has the checkpoint's value.
_DERIVED_KEYS = re.compile(
    r"MODEL\.DETR\.(NUM_CLASSES|CLASS_NAMES|STUFF_CLASSES|COCO_\w*CHANNELS|QUERIES\.GROW)|INPUT\.BIT_DEPTH"
)
# These keys describe a detector's network, losses and input size.
_ARCHITECTURE_KEYS = re.compile(
    r"MODEL\.(?!ROI_HEADS|BACKBONE\.FREEZE_AT)|INPUT\.(FORMAT|SQUARE|TILE_SIZE|M(IN|AX)_SIZE_T)"
)


def load_checkpoint_config(weights: Weights, config: str | Path | CfgNode | None, opts: Sequence[Any]) -> CfgNode:
    """Loads `config`, or the checkpoint's stored config if `config` is None, and applies `opts`."""
    if config is not None:
        return load_config(config, opts)
    if not (weights.base_config or weights.contents):
        raise UserError(
            f"'{weights.source}' ({weights.origin}) contains no config. Pass the config that it was trained with, "
            f"from {CONFIGS.resolve()}."
        )
    cfg = load_config(CONFIGS / weights.base_config if weights.base_config else {})
    assign_settings(cfg, _select_settings(cfg, weights))
    apply_overrides(cfg, opts)
    return cfg


def merge_checkpoint_config(cfg: CfgNode, weights: Weights, explicit_keys: Collection[str] = ()) -> Weights:
    """Copies the checkpoint's preprocessing and model settings to `cfg`, except `explicit_keys`. Logs differences.

    Returns `weights` with the explicit values in its settings, so that `load_detector` accepts them.
    """
    copy_architecture_settings(cfg, weights, explicit_keys)
    settings = {key: value for key, value in _select_settings(cfg, weights).items() if _INFERENCE_KEYS.match(key)}
    if weights.class_names:
        settings |= {"MODEL.DETR.CLASS_NAMES": weights.class_names, "MODEL.DETR.NUM_CLASSES": len(weights.class_names)}
    current = dump_settings(cfg)
    differences = {key: value for key, value in settings.items() if current.get(key) != value}
    explicit = {key: current[key] for key in differences if key in explicit_keys}
    for key, value in differences.items():
        if key in explicit:
            logger.warning(f"{key} is overridden to {current[key]!r}; the checkpoint was trained with {value!r}.")
        elif not _DERIVED_KEYS.match(key):
            logger.warning(f"{key} is the checkpoint's {value!r}, which replaces the config's {current.get(key)!r}.")
    assign_settings(cfg, {key: value for key, value in differences.items() if key not in explicit})
    class_names = explicit.get("MODEL.DETR.CLASS_NAMES", weights.class_names)
    return replace(weights, settings=weights.settings | explicit, class_names=class_names)


def copy_architecture_settings(cfg: CfgNode, weights: Weights, explicit_keys: Collection[str]) -> None:
    """Applies and then resets MODEL.ARCHITECTURE_FROM_WEIGHTS, so that the resulting config reproduces the run.

    `cfg` keeps `explicit_keys`, sizes and a query count that it fixes, and its plug-in if `weights` has none.
    """
    if not cfg.MODEL.ARCHITECTURE_FROM_WEIGHTS:
        return
    cfg.MODEL.ARCHITECTURE_FROM_WEIGHTS = False
    if not (weights.base_config or weights.contents):
        logger.warning(f"'{weights.source}' stores no config. Unless it fits this one, use its model's --config-file.")
        return
    stored, current = dump_settings(load_checkpoint_config(weights, None, ())), dump_settings(cfg)
    deriving_settings = {key: current[key] for key, _ in DERIVING_KEYS.values()}
    kept_keys = {*explicit_keys, *(key for key, (flag, _) in DERIVING_KEYS.items() if not current[flag])}
    kept_keys |= {"INPUT.TILE_SIZE"} if cfg.INPUT.TILE_SIZE else set()
    if stored["MODEL.DETR.DECODER.PLUGIN"] == "none":
        kept_keys |= {key for key in current if re.match(r"MODEL\.DETR\.(DECODER\.PLUGIN|EASE\.)", key)}
    differences = {
        key: value
        for key, value in stored.items()
        if _ARCHITECTURE_KEYS.match(key) and current.get(key) != value and key not in kept_keys
        if not (_RUN_TIME_KEYS.match(key) or _DERIVED_KEYS.match(key))
    }
    if differences:
        logger.warning(f"These settings are taken from '{weights.source}': {differences}")
    assign_settings(cfg, differences | deriving_settings)


def _select_settings(cfg: CfgNode, weights: Weights) -> dict[str, Any]:
    """Returns the settings to restore. Keys that `cfg` lacks are omitted: they vary between Detectron2 versions."""
    known_keys = flatten_settings(cfg).keys() - list_ignored_keys(cfg)
    return {
        key: value
        for key, value in weights.settings.items()
        if (key in known_keys or key.startswith("MODEL.DETR.")) and not _RUN_TIME_KEYS.match(key)
    }
