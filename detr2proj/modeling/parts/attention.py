"""Factories of the attention modules."""

from typing import Any

from detectron2.config import CfgNode

from ...core.attention.conditional import ConditionalCrossAttention, ConditionalSelfAttention
from ...core.attention.deformable import DeformableCrossAttention, DeformableEncoderAttention
from ...core.attention.dense import DenseCrossAttention, DenseEncoderAttention, DenseSelfAttention
from ...core.attention.local import LocalCrossAttention
from ...core.attention.rcda import RowColumnCrossAttention, RowColumnEncoderAttention
from ..registry import CROSS_ATTENTION, ENCODER_ATTENTION, SELF_ATTENTION


def count_cross_attention_heads(cfg: CfgNode) -> int:
    return cfg.MODEL.DETR.DECODER.CROSS_ATTENTION_HEADS or cfg.MODEL.DETR.NUM_HEADS


def _get_attention_arguments(cfg: CfgNode, cross: bool = False) -> dict[str, Any]:
    detr = cfg.MODEL.DETR
    heads = count_cross_attention_heads(cfg) if cross else detr.NUM_HEADS
    return dict(dim=detr.HIDDEN_DIM, heads=heads, dropout=detr.DROPOUT)


def _get_dense_arguments(cfg: CfgNode, cross: bool = False) -> dict[str, Any]:
    return dict(_get_attention_arguments(cfg, cross), xavier=cfg.MODEL.DETR.LAYER_INIT == "xavier")


def _get_deformable_arguments(cfg: CfgNode, cross: bool = False) -> dict[str, Any]:
    detr, heads = cfg.MODEL.DETR, _get_attention_arguments(cfg, cross)["heads"]
    points = detr.DECODER.POINTS_PER_LEVEL if cross and detr.DECODER.POINTS_PER_LEVEL else detr.NUM_POINTS
    return dict(dim=detr.HIDDEN_DIM, heads=heads, levels=detr.NUM_LEVELS, points=points)


ENCODER_ATTENTION.named("dense")(lambda cfg, layer: DenseEncoderAttention(**_get_dense_arguments(cfg)))
ENCODER_ATTENTION.named("deformable")(lambda cfg, layer: DeformableEncoderAttention(**_get_deformable_arguments(cfg)))
ENCODER_ATTENTION.named("rcda")(lambda cfg, layer: RowColumnEncoderAttention(**_get_attention_arguments(cfg)))

SELF_ATTENTION.named("dense")(lambda cfg, layer: DenseSelfAttention(**_get_dense_arguments(cfg)))
SELF_ATTENTION.named("conditional")(lambda cfg, layer: ConditionalSelfAttention(**_get_attention_arguments(cfg)))

CROSS_ATTENTION.named("dense")(lambda cfg, layer: DenseCrossAttention(**_get_dense_arguments(cfg, cross=True)))
CROSS_ATTENTION.named("deformable")(
    lambda cfg, layer: DeformableCrossAttention(**_get_deformable_arguments(cfg, cross=True))
)
CROSS_ATTENTION.named("unprojected_deformable")(
    lambda cfg, layer: DeformableCrossAttention(**_get_deformable_arguments(cfg, cross=True), project=False)
)
CROSS_ATTENTION.named("local")(lambda cfg, layer: LocalCrossAttention(**_get_dense_arguments(cfg, cross=True)))
CROSS_ATTENTION.named("rcda")(lambda cfg, layer: RowColumnCrossAttention(**_get_attention_arguments(cfg, cross=True)))
CROSS_ATTENTION.named("conditional")(
    lambda cfg, layer: ConditionalCrossAttention(**_get_attention_arguments(cfg, cross=True), first_layer=layer == 0)
)
