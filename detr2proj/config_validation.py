"""Rejects invalid config values, and changes to Detectron2 keys that this project ignores."""

import re
from collections.abc import Callable, Iterator
from operator import attrgetter, lt
from typing import Any

import torch
from detectron2.config import CfgNode, get_cfg
from detectron2.modeling import BACKBONE_REGISTRY, META_ARCH_REGISTRY

from .config_loader import flatten_settings
from .errors import UserError

# The Detectron2 keys that this project reads. It also reads every key that `add_detr_config` adds.
_SUPPORTED_KEYS = re.compile(
    r"VERSION|OUTPUT_DIR|SEED|CUDNN_BENCHMARK|DATASETS\.(TRAIN|TEST)$"
    r"|MODEL\.(DEVICE|META_ARCHITECTURE|WEIGHTS|PIXEL_|BACKBONE\.|RESNETS\.|ROI_HEADS\.SCORE_THRESH_TEST)"
    r"|INPUT\.(M(IN|AX)_SIZE_|RANDOM_FLIP|CROP\.|FORMAT)|TEST\.(EVAL_PERIOD|DETECTIONS_PER_IMAGE)"
    r"|DATALOADER\.(NUM_WORKERS|ASPECT_RATIO_GROUPING|SAMPLER_TRAIN|REPEAT_THRESHOLD|FILTER_EMPTY_ANNOTATIONS)"
    r"|SOLVER\.(LR_SCHEDULER_NAME|MAX_ITER|BASE_LR|WEIGHT_DECAY$|GAMMA|STEPS|WARMUP_|CHECKPOINT_PERIOD|IMS_PER_BATCH"
    r"|CLIP_GRADIENTS\.(ENABLED|CLIP_TYPE|CLIP_VALUE)|AMP\.)"
)
_RESNET_BACKBONES = ("build_detr_resnet_backbone", "build_resnet_backbone")
_OTHER_BACKBONES = ("build_timm_backbone", "build_resnet_vd_backbone", "build_vit_backbone")
_CHOICES = {
    "MODEL.RESNETS.DEPTH": (18, 34, 50, 101, 152),
    "MODEL.RESNETS.NORM": ("FrozenBN", "BN", "SyncBN", "GN", "nnSyncBN", "naiveSyncBN", "naiveSyncBN_N"),
    "MODEL.RESNETS.RES5_DILATION": (1, 2),
    "INPUT.FORMAT": ("RGB", "BGR"),
    "INPUT.RANDOM_FLIP": ("horizontal", "vertical", "none"),
    "INPUT.MIN_SIZE_TRAIN_SAMPLING": ("choice", "range"),
    "INPUT.CROP.TYPE": ("relative_range", "relative", "absolute", "absolute_range"),
    "INPUT.BIT_DEPTH": (0, *range(8, 17)),
    "DATALOADER.SAMPLER_TRAIN": ("TrainingSampler", "RepeatFactorTrainingSampler"),
    "SOLVER.LR_SCHEDULER_NAME": ("WarmupMultiStepLR", "WarmupCosineLR"),
    "SOLVER.WARMUP_METHOD": ("linear", "constant"),
}
_NON_NEGATIVE = (
    *("SOLVER.BASE_LR", "SOLVER.WEIGHT_DECAY", "SOLVER.GAMMA", "SOLVER.WARMUP_FACTOR", "SOLVER.WARMUP_ITERS"),
    *("SOLVER.BACKBONE_MULTIPLIER", "SOLVER.SAMPLING_MULTIPLIER", "SOLVER.PLUGIN_MULTIPLIER", "SOLVER.EPOCHS"),
    *("SOLVER.MIN_ITER", "SOLVER.MICRO_BATCH", "SOLVER.CHECKPOINT_PERIOD", "SOLVER.CHECKPOINTS_KEPT"),
    *("DATALOADER.NUM_WORKERS", "DATALOADER.CACHE_IMAGES", "TEST.EVAL_PERIOD", "TEST.IMS_PER_BATCH"),
    *("INPUT.MIN_SIZE_TEST", "INPUT.SHRINK_TO", "MODEL.BACKBONE.FREEZE_AT", "MODEL.DETR.DENOISING.BOX_NOISE"),
    *("MODEL.DETR.LOSS.FOCAL_GAMMA", "MODEL.DETR.LOSS.BINS", "MODEL.DETR.LOSS.DISTILLATION", "TEST.EVAL_COUNT"),
    *("TEST.EARLY_STOP_COUNT", "SOLVER.MAX_MEGAPIXELS", "INPUT.AUTO_SIZE.OBJECT_SIZE", "DATALOADER.REPEAT_THRESHOLD"),
    *("INPUT.VIEWS.MAX_ROTATION", "MODEL.DETR.BOX3D.OVERLAP_MARGIN"),
    *(f"MODEL.DETR.{part}.{term}" for part in ("LOSS", "MATCHER") for term in ("CLASS", "L1", "GIOU", "MASK", "DICE")),
)
_POSITIVE = (
    *("INPUT.MAX_SIZE_TRAIN", "INPUT.MAX_SIZE_TEST", "TEST.DETECTIONS_PER_IMAGE", "SOLVER.CLIP_GRADIENTS.CLIP_VALUE"),
    *("MODEL.DETR.HIDDEN_DIM", "MODEL.DETR.FEED_FORWARD_DIM", "MODEL.DETR.EASE.HIDDEN_DIM"),
    *("MODEL.DETR.IMAGE_POSITION.TEMPERATURE", "MODEL.DETR.HEADS.LOGIT_EPS", "INPUT.LARGE_SCALE_JITTER.SIZE"),
    *("MODEL.DETR.HEADS.BIN_SCALE", "MODEL.DETR.HEADS.BIN_LIMIT", "SOLVER.LAYER_DECAY"),
    *(f"MODEL.VIT.{name}" for name in ("DIM", "NUM_HEADS", "PATCH_SIZE", "GRID_SIZE", "NUM_WINDOWS")),
)
_FRACTIONS = (
    *("MODEL.DETR.DROPOUT", "MODEL.TIMM.DROP_PATH", "MODEL.ROI_HEADS.SCORE_THRESH_TEST", "SOLVER.EMA.DECAY"),
    *("DATASETS.HOLD_OUT", "MODEL.DETR.LOSS.FOCAL_ALPHA", "MODEL.DETR.MASKS.PANOPTIC_THRESHOLD"),
    *("INPUT.FINAL_STAGE_FRACTION", "INPUT.VIEWS.GRID_MASK"),
)

Rule = tuple[str, Callable[[Any], object], str]  # a key, a predicate on its value, and a description of valid values


def list_ignored_keys(cfg: CfgNode) -> set[str]:
    """Returns the Detectron2 keys that have no effect. An external backbone may read any MODEL key, such as FPN's."""
    is_builtin_backbone = cfg.MODEL.BACKBONE.NAME in (*_RESNET_BACKBONES, *_OTHER_BACKBONES)
    return {
        key
        for key in flatten_settings(get_cfg())
        if not _SUPPORTED_KEYS.match(key) and (is_builtin_backbone or not re.match(r"MODEL\.\w+\.", key))
    }


def validate_config(cfg: CfgNode) -> None:
    for key, predicate, expected in _list_rules(cfg):
        value = attrgetter(key)(cfg)
        try:
            is_valid = predicate(value)
        except TypeError:
            is_valid = False
        if not is_valid:
            raise UserError(f"{key} {value!r} is invalid: it must be {expected}.")

    def normalise_sequences(value: Any) -> Any:
        return [*map(normalise_sequences, value)] if isinstance(value, list | tuple) else value

    values, defaults = flatten_settings(cfg), flatten_settings(get_cfg())
    changed_keys = sorted(
        key for key in list_ignored_keys(cfg) if normalise_sequences(values[key]) != normalise_sequences(defaults[key])
    )
    if changed_keys and cfg.MODEL.META_ARCHITECTURE == "DetrDetector":
        raise UserError(f"These Detectron2 keys have no effect in detr2proj; remove them: {', '.join(changed_keys)}.")


def _list_rules(cfg: CfgNode) -> Iterator[Rule]:
    registered = {"MODEL.BACKBONE.NAME": BACKBONE_REGISTRY, "MODEL.META_ARCHITECTURE": META_ARCH_REGISTRY}
    for key, choices in (_CHOICES | {key: tuple(sorted(dict(names))) for key, names in registered.items()}).items():
        yield key, choices.__contains__, f"one of {', '.join(map(str, choices))}"
    yield from ((key, lambda value: value >= 0, "at least 0") for key in _NON_NEGATIVE)
    yield from ((key, lambda value: value > 0, "above 0") for key in _POSITIVE)
    yield from ((key, lambda value: 0 <= value < 1, "at least 0 and below 1") for key in _FRACTIONS)
    for key in ("MODEL.SKIP_WEIGHTS", "MODEL.DETR.LOSS.TERMS", "INPUT.AUGMENTATIONS", "INPUT.STRONG_AUGMENTATIONS"):
        yield key, lambda names: all(isinstance(name, str) and name for name in names), "a list of non-empty strings"
    yield "SEED", lambda value: value < 2**32, "below 2**32"
    yield "INPUT.MIN_SIZE_TRAIN", lambda sides: sides and min(sides) >= 0, "a list of sizes, none negative"
    yield "INPUT.CROP.MIN_SIZES", lambda sides: sides and min(sides) > 0, "a list of sizes above 0"
    for key in ("MODEL.DETR.BOX3D.DETECTION_RANGE", "MODEL.DETR.BOX3D.POSITION_RANGE"):
        yield key, lambda x: len(x) == 6 and all(map(lt, x[:3], x[3:])), "the minimum x, y and z, then larger maxima"
    yield "INPUT.VIEWS.SIZE", lambda size: len(size) == 2 and min(size) >= 2, "a height and a width in pixels"
    yield "INPUT.TILE_SIZE", lambda size: size == 0 or size >= 32, "0, or at least 32 pixels"
    yield "DATASETS.CLASS_MAP", lambda pairs: all("=" in pair[1:] for pair in pairs), "a list of NAME=NEW_NAME"
    yield "INPUT.MAX_ZOOM_OUT", lambda factor: 1 <= factor <= 8, "between 1 and 8"
    yield "MODEL.VIT.DIM", lambda dim: dim % cfg.MODEL.VIT.NUM_HEADS == 0, "a multiple of MODEL.VIT.NUM_HEADS"
    if cfg.DATALOADER.SAMPLER_TRAIN == "TrainingSampler":
        yield "DATALOADER.REPEAT_THRESHOLD", (0.0).__eq__, "0 unless SAMPLER_TRAIN is RepeatFactorTrainingSampler"
    else:
        yield "DATALOADER.REPEAT_THRESHOLD", lambda value: 0 < value <= 1, "a fraction above 0 for this sampler"
    for key in (
        "INPUT.LARGE_SCALE_JITTER.SCALES",
        "INPUT.AUTO_SIZE.SCALES",
        "INPUT.VIEWS.SCALES",
        "INPUT.VIEWS.SCENE_SCALES",
    ):
        yield key, lambda pair: len(pair) == 2 and 0 < pair[0] <= pair[1], "a range above 0"
    yield "SOLVER.STEPS", lambda steps: min(steps, default=0) >= 0, "a list of steps, none negative"
    yield "MODEL.PIXEL_MEAN", lambda means: len(means) == 3, "three numbers"
    yield "MODEL.PIXEL_STD", lambda scales: len(scales) == 3 and min(scales) > 0, "three numbers above 0"
    if cfg.INPUT.CROP.ENABLED and cfg.INPUT.CROP.TYPE.startswith("relative"):
        yield "INPUT.CROP.SIZE", lambda size: len(size) == 2 and 0 < min(size) <= max(size) <= 1, "two fractions"
    elif cfg.INPUT.CROP.ENABLED:
        yield "INPUT.CROP.SIZE", lambda size: len(size) == 2 and min(size) >= 1, "two sizes in pixels"
    if cfg.INPUT.CROP.ENABLED and cfg.INPUT.CROP.TYPE == "absolute_range":
        yield "INPUT.CROP.SIZE", lambda size: size[0] <= size[1], "the smallest size and then the largest"
    if cfg.MODEL.BACKBONE.NAME in _RESNET_BACKBONES:
        yield "MODEL.TIMM.NAME", lambda name: not name, "empty unless MODEL.BACKBONE.NAME is build_timm_backbone"
    if cfg.MODEL.BACKBONE.NAME in _RESNET_BACKBONES and cfg.MODEL.RESNETS.DEPTH < 50:
        required = {"RES2_OUT_CHANNELS": 64, "RES5_DILATION": 1, "NUM_GROUPS": 1, "DEFORM_ON_PER_STAGE": [False] * 4}
        yield from ((f"MODEL.RESNETS.{key}", n.__eq__, f"{n} at a depth of 18 or 34") for key, n in required.items())


def check_device(cfg: CfgNode, num_gpus: int = 1) -> None:
    try:
        device = torch.device(cfg.MODEL.DEVICE)
        if device.type != "cuda":
            torch.empty(1, device=device)
            return
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UserError(f"MODEL.DEVICE '{cfg.MODEL.DEVICE}' is not an available device. Use cuda or cpu.") from error
    if device.index is not None and num_gpus > 1:
        raise UserError(
            f"MODEL.DEVICE '{device}' would put all {num_gpus} processes on one GPU. "
            "Set MODEL.DEVICE cuda, and choose the GPUs with CUDA_VISIBLE_DEVICES."
        )
    if (required_count := max(num_gpus, (device.index or 0) + 1)) > torch.cuda.device_count():
        raise UserError(
            f"Requested {required_count} GPU(s) with MODEL.DEVICE '{device}', but this machine has "
            f"{torch.cuda.device_count()}. Lower --num-gpus, or set MODEL.DEVICE cpu."
        )
