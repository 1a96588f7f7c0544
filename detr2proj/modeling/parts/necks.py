"""Factories of the necks."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from torch import nn

from ...core.necks.hybrid import AggregatingFusion, CrossStageFusion, HybridEncoder
from ...core.necks.projection import ProjectionNeck
from ...core.necks.projector import Projector
from ...core.necks.pyramid import SimplePyramid
from ...core.necks.tokens import FusionNeck
from ...core.position import AxisPosition, ImagePosition
from ...errors import UserError
from ..registry import NECK


def _get_token_arguments(cfg: CfgNode, needs: Collection[str]) -> dict[str, Any]:
    detr = cfg.MODEL.DETR
    return dict(
        position=ImagePosition(detr.HIDDEN_DIM, detr.IMAGE_POSITION.OFFSET, detr.IMAGE_POSITION.TEMPERATURE),
        axes=AxisPosition(detr.HIDDEN_DIM) if "axes" in needs else None,
        masks_padding=detr.PADDING_MASK,
    )


def _check_level_count(cfg: CfgNode, is_valid: bool, expected: str) -> None:
    if not is_valid:
        detr = cfg.MODEL.DETR
        raise UserError(
            f"MODEL.DETR.NUM_LEVELS {detr.NUM_LEVELS} is invalid: "
            f"with MODEL.DETR.NECK '{detr.NECK}' it must be {expected}."
        )


@NECK.named("projection")
def build_projection_neck(cfg: CfgNode, input_shapes: Sequence[ShapeSpec], needs: Collection[str]) -> nn.Module:
    detr = cfg.MODEL.DETR
    _check_level_count(cfg, len(input_shapes) <= detr.NUM_LEVELS, "at least the length of MODEL.DETR.IN_FEATURES")
    return ProjectionNeck(
        in_channels=[shape.channels for shape in input_shapes],
        dim=detr.HIDDEN_DIM,
        num_levels=detr.NUM_LEVELS,
        norm=detr.NECK_NORM,
        **_get_token_arguments(cfg, needs),
    )


@NECK.named("hybrid")
def build_hybrid_neck(
    cfg: CfgNode, input_shapes: Sequence[ShapeSpec], needs: Collection[str], light: bool = False
) -> nn.Module:
    detr, hybrid = cfg.MODEL.DETR, cfg.MODEL.DETR.HYBRID
    _check_level_count(cfg, len(input_shapes) == detr.NUM_LEVELS, "the length of MODEL.DETR.IN_FEATURES")
    fusion_class = AggregatingFusion if light else CrossStageFusion
    encoder = HybridEncoder(
        in_channels=[shape.channels for shape in input_shapes],
        dim=hybrid.DIM,
        output_dim=detr.HIDDEN_DIM,
        heads=hybrid.NUM_HEADS,
        feed_forward_dim=hybrid.FEED_FORWARD_DIM,
        build_fusion=partial(fusion_class, width=hybrid.FUSION_WIDTH, depth=hybrid.FUSION_DEPTH, norm=hybrid.NORM),
        light=light,
        norm=hybrid.NORM,
    )
    return FusionNeck(encoder, **_get_token_arguments(cfg, needs))


NECK.named("light_hybrid")(partial(build_hybrid_neck, light=True))


@NECK.named("projector")
def build_projector_neck(cfg: CfgNode, input_shapes: Sequence[ShapeSpec], needs: Collection[str]) -> nn.Module:
    has_one_stride = len({shape.stride for shape in input_shapes}) == 1
    _check_level_count(cfg, cfg.MODEL.DETR.NUM_LEVELS == 1 and has_one_stride, "1, with IN_FEATURES of one stride")
    projector = Projector(in_channels=[shape.channels for shape in input_shapes], dim=cfg.MODEL.DETR.HIDDEN_DIM)
    return FusionNeck(projector, **_get_token_arguments(cfg, needs))


@NECK.named("pyramid")
def build_pyramid_neck(cfg: CfgNode, input_shapes: Sequence[ShapeSpec], needs: Collection[str]) -> nn.Module:
    detr = cfg.MODEL.DETR
    pyramid = SimplePyramid(
        in_channels=[shape.channels for shape in input_shapes], dim=detr.HIDDEN_DIM, num_levels=detr.NUM_LEVELS
    )
    return FusionNeck(pyramid, **_get_token_arguments(cfg, needs))
