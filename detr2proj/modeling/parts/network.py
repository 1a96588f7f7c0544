"""Factories of the tasks, encoders, heads and decoder plug-ins."""

from collections.abc import Callable
from functools import partial

from detectron2.config import CfgNode
from torch import Tensor, nn

from ...core.boxes import RelativeBoxCoder, SigmoidBoxCoder
from ...core.decoder import NoPlugin
from ...core.ease import Ease
from ...core.encoders.transformer import Encoder, EncoderLayer
from ...core.heads.distribution import Bins, DistributionHeads
from ...core.heads.mlp import Heads, Refine, build_box_head, build_class_head
from ...core.heads.unified import UnifiedHeads
from ..build import build_layers
from ..classes import count_head_channels
from ..registry import CLASS_LOSS, DECODER_PLUGIN, ENCODER, ENCODER_ATTENTION, HEADS, TASK
from ..tasks.box import BoxTask
from ..validation import has_mask_head
from .attention import count_cross_attention_heads

_CANVAS_MULTIPLE = 32  # the backbone's largest stride

DECODER_PLUGIN.named("none")(lambda cfg, probabilities: NoPlugin())


@TASK.named("box")
def build_box_task(cfg: CfgNode) -> BoxTask:
    detr = cfg.MODEL.DETR
    box_coder = RelativeBoxCoder() if detr.BOX_CODER == "relative" else SigmoidBoxCoder(detr.HEADS.LOGIT_EPS)
    return BoxTask(box_coder, canvas_multiple=0 if detr.PADDING_MASK else _CANVAS_MULTIPLE)


@ENCODER.named("transformer")
def build_transformer_encoder(cfg: CfgNode) -> nn.Module:
    detr = cfg.MODEL.DETR
    layers = build_layers(cfg, EncoderLayer, detr.ENCODER.NUM_LAYERS, attention=ENCODER_ATTENTION)
    return Encoder(layers=layers, dim=detr.HIDDEN_DIM, fuse_memory=detr.ENCODER.FUSE_MEMORY)


@HEADS.named("mlp")
def build_mlp_heads(cfg: CfgNode, has_reference: bool, heads_class: type[Heads] = Heads) -> nn.Module:
    detr, box_coder = cfg.MODEL.DETR, TASK.build(cfg).box_coder
    has_low_prior = detr.HEADS.CLASS_PRIOR and not CLASS_LOSS.build(cfg).has_background
    return heads_class(
        dim=detr.HIDDEN_DIM,
        classes=build_class_head(detr.HIDDEN_DIM, count_head_channels(cfg), has_low_prior),
        boxes=build_box_head(detr.HIDDEN_DIM, has_reference, box_coder.code_size),
        num_heads=1 if detr.HEADS.SHARED else detr.DECODER.NUM_LAYERS,
        num_layers=detr.DECODER.NUM_LAYERS,
        norm=detr.HEADS.NORM,
        refine=Refine(detr.DECODER.REFINE),
        size_bias=detr.HEADS.SIZE_BIAS,
        box_coder=box_coder,
        returns_hidden=has_mask_head(cfg),
    )


HEADS.named("unified")(partial(build_mlp_heads, heads_class=UnifiedHeads))


@HEADS.named("distribution")
def build_distribution_heads(cfg: CfgNode, has_reference: bool) -> nn.Module:
    detr = cfg.MODEL.DETR
    return DistributionHeads(
        dim=detr.HIDDEN_DIM,
        num_channels=count_head_channels(cfg),
        num_layers=detr.DECODER.NUM_LAYERS,
        bins=Bins(detr.HEADS.BIN_SCALE, detr.HEADS.BIN_LIMIT),
        box_coder=TASK.build(cfg).box_coder,
    )


@DECODER_PLUGIN.named("ease")
def build_ease_plugin(cfg: CfgNode, probabilities: Callable[[Tensor], Tensor]) -> nn.Module:
    detr = cfg.MODEL.DETR
    return Ease(
        num_layers=detr.DECODER.NUM_LAYERS,
        heads=detr.NUM_HEADS,
        cross_heads=count_cross_attention_heads(cfg),
        probabilities=probabilities,
        box_coder=TASK.build(cfg).box_coder,
        self_attention=detr.EASE.SELF_ATTENTION,
        cross_attention=detr.EASE.CROSS_ATTENTION,
        hidden_dim=detr.EASE.HIDDEN_DIM,
        self_bias=None if detr.EASE.RANDOM_INIT else detr.EASE.INIT_BIAS + detr.EASE.SELF_INIT_OFFSET,
        self_slope=detr.EASE.SELF_INIT_SLOPE,
        cross_bias=None if detr.EASE.RANDOM_INIT else detr.EASE.INIT_BIAS,
        cross_slope=detr.EASE.INIT_SLOPE,
        renormalise=detr.EASE.RENORMALISE,
    )
