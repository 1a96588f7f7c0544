"""Factories of the segmentation tasks, mask heads and mask loss terms."""

from collections.abc import Sequence
from dataclasses import replace

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from torch import nn

from ...core.losses.class_losses import ClassLoss
from ...core.losses.mask_terms import DenseMaskTerm, PointMaskTerm, RegionMaskTerm
from ...core.losses.terms import LossTerm
from ...core.masks.attention_fpn import AttentionFpnHead
from ...core.masks.dot_product import DotProductHead
from ...core.masks.panoptic import merge_masks_by_logit, merge_masks_by_score
from ...errors import UserError
from ..classes import list_stuff_flags
from ..registry import LOSS_TERM, MASK_HEAD, TASK
from ..tasks.segmentation import SegmentationTask

MASK_HEAD.named("none")(lambda cfg, input_shapes: None)


@TASK.named("instance")
def build_instance_task(cfg: CfgNode) -> SegmentationTask:
    box_task, detr = TASK.get("box")(cfg), cfg.MODEL.DETR
    return SegmentationTask(
        box_coder=box_task.box_coder,
        canvas_multiple=box_task.canvas_multiple,
        metrics=("segm", "bbox"),
        resize_mode=detr.MASKS.RESIZE,
        rescore=detr.MASKS.RESCORE,
        is_stuff=(False,) * detr.NUM_CLASSES,
    )


@TASK.named("panoptic")
def build_panoptic_task(cfg: CfgNode) -> SegmentationTask:
    settings = cfg.MODEL.DETR.MASKS
    return replace(
        build_instance_task(cfg),
        metrics=("panoptic_seg", "segm", "bbox"),
        is_stuff=list_stuff_flags(cfg),
        merge=merge_masks_by_logit if settings.PANOPTIC_MERGE == "logit" else merge_masks_by_score,
        segment_threshold=settings.PANOPTIC_THRESHOLD,
    )


@MASK_HEAD.named("attention_fpn")
def build_attention_fpn_head(cfg: CfgNode, input_shapes: Sequence[ShapeSpec]) -> nn.Module:
    in_channels = [shape.channels for shape in reversed(input_shapes)]
    return AttentionFpnHead(dim=cfg.MODEL.DETR.HIDDEN_DIM, heads=cfg.MODEL.DETR.NUM_HEADS, in_channels=in_channels)


@MASK_HEAD.named("dot_product")
def build_dot_product_head(cfg: CfgNode, input_shapes: Sequence[ShapeSpec]) -> nn.Module:
    detr = cfg.MODEL.DETR
    if len(input_shapes) != 1:
        raise UserError(
            "MODEL.DETR.MASK_HEAD 'dot_product' needs exactly one name in MODEL.DETR.MASKS.IN_FEATURES, "
            f"got {list(detr.MASKS.IN_FEATURES)}."
        )
    return DotProductHead(dim=detr.HIDDEN_DIM, in_channels=input_shapes[0].channels, box_prior=detr.MASKS.BOX_PRIOR)


def _get_loss_weights(cfg: CfgNode) -> tuple[float, float]:
    return cfg.MODEL.DETR.LOSS.MASK, cfg.MODEL.DETR.LOSS.DICE


LOSS_TERM.named("dense_mask")(lambda cfg, class_loss: DenseMaskTerm(*_get_loss_weights(cfg)))
LOSS_TERM.named("region_mask")(lambda cfg, class_loss: RegionMaskTerm(*_get_loss_weights(cfg)))


@LOSS_TERM.named("point_mask")
def build_point_mask_term(cfg: CfgNode, class_loss: ClassLoss) -> LossTerm:
    detr = cfg.MODEL.DETR
    return PointMaskTerm(*_get_loss_weights(cfg), detr.MATCHER.MASK, detr.MATCHER.DICE, detr.MASKS.NUM_POINTS)
