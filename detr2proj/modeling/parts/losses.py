"""Factories of the class losses, loss terms and matchers."""

from detectron2.config import CfgNode

from ...core.heads.distribution import Bins
from ...core.losses.class_losses import (
    ClassLoss,
    FocalLoss,
    IouAwareLoss,
    MatchabilityAwareLoss,
    PositionSupervisedLoss,
    SoftmaxLoss,
    VarifocalLoss,
)
from ...core.losses.distribution_terms import BinTerm, SelfDistillationTerm
from ...core.losses.matcher import HungarianMatcher
from ...core.losses.terms import ClassTerm, GeneralizedIouTerm, L1Term, LossTerm
from ..registry import CLASS_LOSS, LOSS_TERM, MATCHER, TASK


def _get_focal_arguments(cfg: CfgNode) -> dict[str, float]:
    return dict(alpha=cfg.MODEL.DETR.LOSS.FOCAL_ALPHA, gamma=cfg.MODEL.DETR.LOSS.FOCAL_GAMMA)


CLASS_LOSS.named("softmax")(lambda cfg: SoftmaxLoss())
CLASS_LOSS.named("focal")(lambda cfg: FocalLoss(**_get_focal_arguments(cfg)))
CLASS_LOSS.named("position_supervised")(lambda cfg: PositionSupervisedLoss(**_get_focal_arguments(cfg)))
CLASS_LOSS.named("varifocal")(lambda cfg: VarifocalLoss(**_get_focal_arguments(cfg)))
CLASS_LOSS.named("matchability_aware")(lambda cfg: MatchabilityAwareLoss(**_get_focal_arguments(cfg)))
CLASS_LOSS.named("iou_aware")(lambda cfg: IouAwareLoss(**_get_focal_arguments(cfg)))

MATCHER.named("hungarian")(lambda cfg, terms: HungarianMatcher(terms))


@LOSS_TERM.named("ce")
def build_class_term(cfg: CfgNode, class_loss: ClassLoss) -> LossTerm:
    detr = cfg.MODEL.DETR
    return ClassTerm(
        class_loss=class_loss,
        box_coder=TASK.build(cfg).box_coder,
        cost_weight=detr.MATCHER.CLASS,
        weight=detr.LOSS.CLASS,
        fixed_weight=detr.LOSS.CLASS if detr.DENOISING.CLASS_WEIGHT < 0 else detr.DENOISING.CLASS_WEIGHT,
        fixed_iou_targets=detr.DENOISING.IOU_TARGETS,
        position_modulated=detr.MATCHER.POSITION_MODULATED,
    )


@LOSS_TERM.named("bbox")
def build_l1_term(cfg: CfgNode, class_loss: ClassLoss) -> LossTerm:
    return L1Term("bbox", cfg.MODEL.DETR.MATCHER.L1, cfg.MODEL.DETR.LOSS.L1)


@LOSS_TERM.named("giou")
def build_giou_term(cfg: CfgNode, class_loss: ClassLoss) -> LossTerm:
    return GeneralizedIouTerm("giou", cfg.MODEL.DETR.MATCHER.GIOU, cfg.MODEL.DETR.LOSS.GIOU)


@LOSS_TERM.named("bins")
def build_bin_term(cfg: CfgNode, class_loss: ClassLoss) -> LossTerm:
    detr = cfg.MODEL.DETR
    return BinTerm("bins", detr.LOSS.BINS, Bins(detr.HEADS.BIN_SCALE, detr.HEADS.BIN_LIMIT))


@LOSS_TERM.named("distillation")
def build_distillation_term(cfg: CfgNode, class_loss: ClassLoss) -> LossTerm:
    return SelfDistillationTerm("distillation", cfg.MODEL.DETR.LOSS.DISTILLATION)
