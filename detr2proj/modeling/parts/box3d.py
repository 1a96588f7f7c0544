"""Factories of the parts for multi-view 3D detection."""

from collections.abc import Collection, Sequence

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from torch import nn

from ...core.boxes3d import Box3dCoder, Range
from ...core.heads.tower import ClassTowerHeads
from ...core.losses.class_losses import ClassLoss
from ...core.losses.terms import Code3dTerm, LossTerm
from ...core.necks.camera import CameraNeck
from ...core.queries.anchor3d import Anchor3dQueries
from ..registry import HEADS, LOSS_TERM, NECK, QUERY_INIT, TASK
from ..tasks.box3d import Box3dTask
from .network import build_mlp_heads


def _build_range(bounds: Sequence[float]) -> Range:
    return tuple(zip(bounds[:3], bounds[3:], strict=True))


@TASK.named("box3d")
def build_box3d_task(cfg: CfgNode) -> Box3dTask:
    settings = cfg.MODEL.DETR.BOX3D
    return Box3dTask(Box3dCoder(_build_range(settings.DETECTION_RANGE), settings.OVERLAP_MARGIN))


@NECK.named("camera")
def build_camera_neck(cfg: CfgNode, input_shapes: Sequence[ShapeSpec], needs: Collection[str]) -> nn.Module:
    detr = cfg.MODEL.DETR
    return CameraNeck(
        in_channels=[shape.channels for shape in input_shapes],
        dim=detr.HIDDEN_DIM,
        norm=detr.NECK_NORM,
        depth_count=detr.BOX3D.NUM_DEPTHS,
        position_range=_build_range(detr.BOX3D.POSITION_RANGE),
        centre_range=_build_range(detr.BOX3D.DETECTION_RANGE) if "token_centres" in needs else None,
    )


@QUERY_INIT.named("anchor3d")
def build_anchor3d_queries(cfg: CfgNode, embed: bool) -> nn.Module:
    detr = cfg.MODEL.DETR
    return Anchor3dQueries(dim=detr.HIDDEN_DIM, num_queries=detr.QUERIES.NUM, num_extra=detr.ONE_TO_MANY.NUM)


HEADS.named("class_tower")(lambda cfg, has_reference: build_mlp_heads(cfg, has_reference, ClassTowerHeads))


@LOSS_TERM.named("box3d")
def build_code_term(cfg: CfgNode, class_loss: ClassLoss) -> LossTerm:
    return Code3dTerm("bbox", cfg.MODEL.DETR.MATCHER.L1, cfg.MODEL.DETR.LOSS.L1)
