"""Rejects invalid model settings and incompatible parts, and names their config keys."""

import logging
import math
from collections.abc import Mapping
from operator import attrgetter
from typing import Any

import torch
from detectron2.config import CfgNode

from ..core.heads.mlp import Refine
from ..errors import UserError
from ..ops.linear import CPU_HAS_BFLOAT16
from .registry import TASK

# For each name in a part's `needs`: its description, the key that controls it, and the values that provide it.
_NEEDS = {
    "reference": ("reference points or boxes", "QUERIES.NAME", "learned_point, anchor, proposal or unified"),
    "embedding": ("a query embedding", "QUERIES.NAME", "any built-in name but unified or replicated"),
    "position_from_reference": ("positions computed from references", "DECODER.POSITION", "box"),
    "single_level": ("a single feature map", "NUM_LEVELS", "1, with one name in IN_FEATURES"),
    "unified_heads": ("Mask DINO's heads", "HEADS.NAME", "unified"),
    "edge_distributions": ("distributions of box edges", "HEADS.NAME", "distribution"),
    "cameras": ("calibrated cameras", "TASK", "box3d"),
    "camera_tokens": ("the tokens of all views", "NECK", "camera"),
    "reference_3d": ("3D reference points", "QUERIES.NAME", "anchor3d"),
    "any_reference": ("reference points", "QUERIES.NAME", "any built-in name but learned"),
    "boxes_2d": ("2D boxes", "TASK", "box, instance or panoptic"),
    "canvas_boxes": ("boxes as fractions of the padded input", "PADDING_MASK", "False"),
    "masks": ("a mask head", "MASK_HEAD", "attention_fpn or dot_product"),
    "mask_task": ("mask targets", "TASK", "instance or panoptic"),
    "mask_loss": ("a mask loss", "LOSS.TERMS", "dense_mask, point_mask or region_mask"),
    "point_sampling": ("logits at arbitrary points", "MASK_HEAD", "dot_product, without MASKS.BOX_PRIOR"),
    "box_prior": ("masks that are cropped to their boxes", "MASKS.BOX_PRIOR", "True, with MASK_HEAD dot_product"),
}
_BUILT_ON_DEMAND = {"axes", "spatial_query", "token_centres"}
_CHOICES = {
    "LAYER_INIT": ("xavier", "cloned"),
    "BOX_CODER": ("sigmoid", "relative"),
    "HYBRID.NORM": ("BN", "FrozenBN", "LN"),
    "DECODER.REFINE": tuple(choice.value for choice in Refine),
    "MASKS.RESIZE": ("bilinear", "nearest"),
    "MASKS.PANOPTIC_MERGE": ("score", "logit"),
}
_MINIMUM_VALUES = {
    **dict.fromkeys(["NUM_CLASSES", "NUM_HEADS", "NUM_POINTS", "DECODER.NUM_LAYERS", "ONE_TO_MANY.REPEATS"], 1),
    **dict.fromkeys(["QUERIES.NUM", "QUERIES.NUM_PATTERNS", "QUERIES.POINT_LAYERS", "MASKS.NUM_POINTS"], 1),
    **dict.fromkeys(
        ["QUERIES.NUM_REPLICAS", "HYBRID.DIM", "HYBRID.FEED_FORWARD_DIM", "HYBRID.FUSION_WIDTH", "HYBRID.NUM_HEADS"], 1
    ),
    **dict.fromkeys(["ENCODER.NUM_LAYERS", "DENOISING.NUM", "ONE_TO_MANY.NUM", "HYBRID.FUSION_DEPTH"], 0),
    "BOX3D.NUM_DEPTHS": 1,
    **dict.fromkeys(["DECODER.CROSS_ATTENTION_HEADS", "DECODER.INFERENCE_LAYERS"], 0),
}


def collect_needs(*parts: Any) -> set[str]:
    return {need for part in parts for need in getattr(part, "needs", ())}


def has_mask_head(cfg: CfgNode) -> bool:
    return cfg.MODEL.DETR.MASK_HEAD != "none"


def uses_cameras(cfg: CfgNode) -> bool:
    """Returns whether the task reads several calibrated views per sample."""
    return "cameras" in getattr(TASK.build(cfg), "provides", ())


def list_mask_features(cfg: CfgNode) -> list[str]:
    return list(cfg.MODEL.DETR.MASKS.IN_FEATURES) if has_mask_head(cfg) else []


def list_backbone_features(cfg: CfgNode) -> list[str]:
    """Returns the names of the backbone outputs that the neck or the mask head reads."""
    return list(dict.fromkeys([*list_mask_features(cfg), *cfg.MODEL.DETR.IN_FEATURES]))


def _format_setting(cfg: CfgNode, key: str) -> str:
    return f"MODEL.DETR.{key} {attrgetter(key)(cfg.MODEL.DETR)!r}"


def resolve_dtype(cfg: CfgNode, training: bool) -> torch.dtype:
    on_cuda, name = cfg.MODEL.DEVICE.startswith("cuda"), cfg.MODEL.PRECISION
    allowed = ["auto", "float32", "bfloat16", *(["float16"] if on_cuda else [])]
    if name not in allowed:
        raise UserError(f"On {cfg.MODEL.DEVICE}, MODEL.PRECISION must be one of {', '.join(allowed)}, got {name!r}.")
    if cfg.SOLVER.AMP.ENABLED and name in ("auto", "float32"):  # Detectron2's mixed precision flag
        name = allowed[-1]
    if name == "auto":
        use_bfloat16 = training and on_cuda and torch.cuda.is_bf16_supported(including_emulation=False)
        name = "bfloat16" if use_bfloat16 else "float32"
    if name == "bfloat16" and cfg.MODEL.DEVICE == "cpu" and not (CPU_HAS_BFLOAT16 or training):  # warns once
        logging.getLogger(__name__).warning(
            "This CPU lacks bfloat16 instructions, so MODEL.PRECISION float32 would be many times faster."
        )
    return getattr(torch, name)


def check_values(cfg: CfgNode, backbone_outputs: list[str]) -> None:
    detr = cfg.MODEL.DETR
    multiple = 32 if detr.NECK_NORM else 4
    rules = [
        *((key, attrgetter(key)(detr) in names, f"one of {', '.join(names)}") for key, names in _CHOICES.items()),
        *((key, attrgetter(key)(detr) >= minimum, f"at least {minimum}") for key, minimum in _MINIMUM_VALUES.items()),
        (
            "IN_FEATURES",
            detr.IN_FEATURES and set(detr.IN_FEATURES) <= set(backbone_outputs),
            f"among the backbone's outputs, {backbone_outputs}",
        ),
        (
            "MASKS.IN_FEATURES",
            list_mask_features(cfg) == [name for name in backbone_outputs if name in list_mask_features(cfg)],
            f"among the backbone's outputs, in their order: {backbone_outputs}",
        ),
        ("MASKS.FREEZE_DETECTOR", has_mask_head(cfg) or not detr.MASKS.FREEZE_DETECTOR, "False without a mask head"),
        (
            "DECODER.POINTS_PER_LEVEL",
            len(points := detr.DECODER.POINTS_PER_LEVEL) in (0, detr.NUM_LEVELS) and min(points, default=1) > 0,
            "empty, or one positive count for each of MODEL.DETR.NUM_LEVELS",
        ),
        (
            "DECODER.CROSS_ATTENTION_HEADS",
            detr.HIDDEN_DIM % max(detr.DECODER.CROSS_ATTENTION_HEADS, 1) == 0,
            "a divisor of MODEL.DETR.HIDDEN_DIM",
        ),
        (
            "HYBRID.DIM",
            detr.HYBRID.DIM % math.lcm(4, max(detr.HYBRID.NUM_HEADS, 1)) == 0,
            "a multiple of 4 and of MODEL.DETR.HYBRID.NUM_HEADS",
        ),
        (
            "QUERIES.NUM_REPLICAS",
            detr.QUERIES.NUM_REPLICAS == 1 or not (detr.DENOISING.NUM or detr.ONE_TO_MANY.NUM or has_mask_head(cfg)),
            "1 with denoising, one-to-many queries or a mask head",
        ),
        (
            "DECODER.REFINE",
            Refine.NONE.value == detr.DECODER.REFINE or not uses_cameras(cfg),
            "none for 3D boxes",
        ),
        (
            "MATCHER.POSITION_MODULATED",
            not (detr.MATCHER.POSITION_MODULATED and uses_cameras(cfg)),
            "False for 3D boxes",
        ),
        (
            "BOX_CODER",
            detr.BOX_CODER != "relative" or detr.QUERIES.NAME not in ("learned", "learned_point", "anchor"),
            "sigmoid unless the queries have reference boxes",
        ),
        (
            "HIDDEN_DIM",
            detr.HIDDEN_DIM % multiple == 0 and detr.HIDDEN_DIM % max(detr.NUM_HEADS, 1) == 0,
            f"a multiple of {multiple} and of MODEL.DETR.NUM_HEADS",
        ),
        (
            "NUM_CLASSES",
            len(detr.CLASS_NAMES) in (0, detr.NUM_CLASSES),
            "the length of MODEL.DETR.CLASS_NAMES",
        ),
    ]
    for key, is_valid, expected in rules:
        if not is_valid:
            raise UserError(f"{_format_setting(cfg, key)} is invalid: it must be {expected}.")


def check_parts(cfg: CfgNode, parts: Mapping[str, list[Any]]) -> None:
    """Raises `UserError` if a part's `needs` are not provided. `parts` maps each MODEL.DETR key to its modules."""
    provided = {name for modules in parts.values() for part in modules for name in getattr(part, "provides", ())}
    provided |= _BUILT_ON_DEMAND | ({"single_level"} if cfg.MODEL.DETR.NUM_LEVELS == 1 else set())
    provided |= set() if "cameras" in provided else {"boxes_2d"}
    provided |= {"any_reference"} if provided & {"reference", "reference_3d"} else set()
    conflicts = []
    for key, modules in parts.items():
        for need in sorted(collect_needs(*modules) - provided):
            if need not in _NEEDS:
                conflicts.append(f"{_format_setting(cfg, key)} needs '{need}', which no other part provides.")
                continue
            description, provider_key, remedy = _NEEDS[need]
            conflicts.append(
                f"{_format_setting(cfg, key)} needs {description}, which {_format_setting(cfg, provider_key)} "
                f"does not provide (use {remedy})."
            )
    if conflicts:
        raise UserError("\n".join(["These parts are incompatible; change one setting of each pair.", *conflicts]))
