"""Builds the core's parts from a Detectron2 config."""

from . import parts  # noqa: F401  (registers the built-in parts)
from .backbones import resnet, resnet_vd, timm_backbone, vit  # noqa: F401  (these register themselves)
from .detector import DetrDetector
from .registry import (
    CLASS_LOSS,
    CROSS_ATTENTION,
    DECODER_PLUGIN,
    ENCODER,
    ENCODER_ATTENTION,
    HEADS,
    LOSS_TERM,
    MASK_HEAD,
    MATCHER,
    NECK,
    QUERY_INIT,
    QUERY_POSITION,
    SELF_ATTENTION,
    TASK,
)

__all__ = [
    "CLASS_LOSS",
    "CROSS_ATTENTION",
    "DECODER_PLUGIN",
    "ENCODER",
    "ENCODER_ATTENTION",
    "HEADS",
    "LOSS_TERM",
    "MASK_HEAD",
    "MATCHER",
    "NECK",
    "QUERY_INIT",
    "QUERY_POSITION",
    "SELF_ATTENTION",
    "TASK",
    "DetrDetector",
]
