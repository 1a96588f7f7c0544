"""Factories of the query initialisers and query positions."""

from typing import Any

from detectron2.config import CfgNode
from torch import nn

from ...core.position import BoxPosition, CoordinatePosition, FixedPosition
from ...core.queries.anchor import AnchorQueries
from ...core.queries.learned import LearnedQueries
from ...core.queries.proposal import ProposalQueries
from ...core.queries.replicated import ReplicatedQueries
from ...core.queries.unified import UnifiedQueries
from ..classes import count_head_channels
from ..registry import CLASS_LOSS, QUERY_INIT, QUERY_POSITION

QUERY_POSITION.named("fixed")(lambda cfg: FixedPosition())
QUERY_POSITION.named("box")(lambda cfg: BoxPosition(cfg.MODEL.DETR.HIDDEN_DIM))
QUERY_POSITION.named("coordinates")(lambda cfg: CoordinatePosition(cfg.MODEL.DETR.HIDDEN_DIM))
QUERY_POSITION.named("clamped_coordinates")(lambda cfg: CoordinatePosition(cfg.MODEL.DETR.HIDDEN_DIM, limit=10))


def _get_query_arguments(cfg: CfgNode) -> dict[str, Any]:
    detr = cfg.MODEL.DETR
    return dict(
        dim=detr.HIDDEN_DIM,
        num_queries=detr.QUERIES.NUM,
        num_extra=detr.ONE_TO_MANY.NUM,
        learn_content=detr.QUERIES.LEARN_CONTENT,
    )


@QUERY_INIT.named("learned")
def build_learned_queries(cfg: CfgNode, embed: bool) -> nn.Module:
    return LearnedQueries(**_get_query_arguments(cfg))


@QUERY_INIT.named("learned_point")
def build_learned_point_queries(cfg: CfgNode, embed: bool) -> nn.Module:
    return LearnedQueries(**_get_query_arguments(cfg), point_layers=cfg.MODEL.DETR.QUERIES.POINT_LAYERS)


@QUERY_INIT.named("anchor")
def build_anchor_queries(cfg: CfgNode, embed: bool) -> nn.Module:
    detr = cfg.MODEL.DETR
    return AnchorQueries(
        dim=detr.HIDDEN_DIM,
        num_anchors=detr.QUERIES.NUM,
        num_patterns=detr.QUERIES.NUM_PATTERNS,
        num_extra=detr.ONE_TO_MANY.NUM,
        grid=detr.QUERIES.GRID,
        embed=embed,
    )


@QUERY_INIT.named("proposal")
def build_proposal_queries(cfg: CfgNode, embed: bool) -> nn.Module:
    return ProposalQueries(
        **_get_query_arguments(cfg),
        num_channels=count_head_channels(cfg),
        has_background=CLASS_LOSS.build(cfg).has_background,
        class_agnostic=cfg.MODEL.DETR.QUERIES.CLASS_AGNOSTIC,
        token_content=cfg.MODEL.DETR.QUERIES.TOKEN_CONTENT,
        embed=embed,
    )


@QUERY_INIT.named("replicated")
def build_replicated_queries(cfg: CfgNode, embed: bool) -> nn.Module:
    detr = cfg.MODEL.DETR
    return ReplicatedQueries(
        dim=detr.HIDDEN_DIM,
        num_channels=count_head_channels(cfg),
        num_queries=detr.QUERIES.NUM,
        num_extra=detr.ONE_TO_MANY.NUM,
        replica_count=detr.QUERIES.NUM_REPLICAS,
    )


@QUERY_INIT.named("unified")
def build_unified_queries(cfg: CfgNode, embed: bool) -> nn.Module:
    detr = cfg.MODEL.DETR
    return UnifiedQueries(
        dim=detr.HIDDEN_DIM,
        num_queries=detr.QUERIES.NUM,
        boxes_from_masks=detr.QUERIES.BOXES_FROM_MASKS,
        eps=detr.HEADS.LOGIT_EPS,
        has_background=CLASS_LOSS.build(cfg).has_background,
    )
