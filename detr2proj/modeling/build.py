"""Assembles the transformer and its criterion from the parts that a config names."""

from collections.abc import Callable
from functools import partial

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from torch import nn

from ..core.decoder import Decoder, DecoderLayer
from ..core.groups.denoising import Denoising, PositiveDenoising
from ..core.groups.one_to_many import OneToMany
from ..core.layers import AddNorm, FeedForward, GatedNorm
from ..core.losses.criterion import Criterion
from ..core.network import Transformer
from ..core.position import WithSpatialQuery
from ..errors import UserError
from . import registry
from .classes import count_foreground_channels
from .tasks.task import Task
from .validation import check_parts, check_values, collect_needs, list_mask_features


def build_transformer(
    cfg: CfgNode, backbone_shapes: dict[str, ShapeSpec], task: Task, criterion: Criterion
) -> Transformer:
    check_values(cfg, list(backbone_shapes))
    detr = cfg.MODEL.DETR
    encoder = registry.ENCODER.build(cfg)
    attention = dict(self_attention=registry.SELF_ATTENTION, cross_attention=registry.CROSS_ATTENTION)
    build_layer = partial(DecoderLayer, cross_residual=GatedNorm if detr.DECODER.GATED_RESIDUAL else AddNorm)
    layers = build_layers(cfg, build_layer, detr.DECODER.NUM_LAYERS, **attention)
    position = registry.QUERY_POSITION.build(cfg)
    query_init = registry.QUERY_INIT.build(cfg, "embedding" in collect_needs(position))
    plugin = registry.DECODER_PLUGIN.build(cfg, criterion.class_loss.probabilities)
    denoising = _build_denoising(cfg)
    parts = {
        "TASK": [task],
        "ENCODER.NAME": [encoder],
        "ENCODER.ATTENTION": list(encoder.modules())[1:],
        "DECODER.CROSS_ATTENTION": [layer.cross_attention for layer in layers],
        "DECODER.SELF_ATTENTION": [layer.self_attention for layer in layers],
        "DECODER.POSITION": [position],
        "DECODER.PLUGIN": [plugin],
        "QUERIES.NAME": [query_init],
        "DENOISING.NUM": [denoising],
        "LOSS.TERMS": list(criterion.terms),
    }
    # Weights that all layers of an attention share belong to the position or the neck, and exist only if needed.
    needs = collect_needs(*(part for modules in parts.values() for part in modules))
    if "spatial_query" in needs:
        position = WithSpatialQuery(position, detr.HIDDEN_DIM)
    neck = registry.NECK.build(cfg, [backbone_shapes[name] for name in detr.IN_FEATURES], needs)
    heads = registry.HEADS.build(cfg, "reference" in getattr(query_init, "provides", ()))
    mask_head = registry.MASK_HEAD.build(cfg, [backbone_shapes[name] for name in list_mask_features(cfg)])
    check_parts(cfg, parts | {"NECK": [neck], "HEADS.NAME": [heads], "MASK_HEAD": [mask_head]})
    if "unified_heads" in collect_needs(query_init):
        query_init.bind_heads(heads)
    extra = detr.ONE_TO_MANY
    return Transformer(
        neck=neck,
        encoder=encoder,
        query_init=query_init,
        decoder=Decoder(
            layers=layers, position=position, heads=heads, plugin=plugin, inference_depth=detr.DECODER.INFERENCE_LAYERS
        ),
        num_queries=query_init.num_queries,
        denoising=denoising,
        mask_head=mask_head,
        one_to_many=OneToMany(extra.NUM, extra.REPEATS, extra.WEIGHT) if extra.NUM else None,
    )


def build_criterion(cfg: CfgNode) -> Criterion:
    class_loss, names = registry.CLASS_LOSS.build(cfg), cfg.MODEL.DETR.LOSS.TERMS
    terms = tuple(registry.LOSS_TERM.get_factory(name)(cfg, class_loss) for name in names)
    if not terms or len({term.name for term in terms}) < len(terms):
        raise UserError(f"MODEL.DETR.LOSS.TERMS {names} must list at least one term, and no two with the same name.")
    matcher = registry.MATCHER.build(cfg, terms)
    return Criterion(matcher=matcher, class_loss=class_loss, terms=terms, pools_pairs=cfg.MODEL.DETR.LOSS.POOL_PAIRS)


def build_layers[Layer: nn.Module](
    cfg: CfgNode, layer_class: Callable[..., Layer], count: int, **attention: registry.PartRegistry
) -> list[Layer]:
    """Builds `count` instances of `layer_class`. `attention` maps each attention argument to its registry."""
    detr = cfg.MODEL.DETR
    layers = [
        layer_class(
            **{argument: part_registry.build(cfg, index) for argument, part_registry in attention.items()},
            feed_forward=FeedForward(detr.HIDDEN_DIM, detr.FEED_FORWARD_DIM, detr.DROPOUT, detr.LAYER_INIT == "xavier"),
            dim=detr.HIDDEN_DIM,
            dropout=detr.DROPOUT,
        )
        for index in range(count)
    ]
    if detr.LAYER_INIT == "cloned":
        for layer in layers[1:]:
            layer.load_state_dict(layers[0].state_dict(), strict=False)  # the first layer may have more weights
    return layers


def _build_denoising(cfg: CfgNode) -> Denoising | None:
    detr = cfg.MODEL.DETR
    if not detr.DENOISING.NUM:
        return None
    return (Denoising if detr.DENOISING.CONTRASTIVE else PositiveDenoising)(
        dim=detr.HIDDEN_DIM,
        num_channels=count_foreground_channels(cfg),
        num_pairs=detr.DENOISING.NUM,
        label_noise=detr.DENOISING.LABEL_NOISE,
        box_noise=detr.DENOISING.BOX_NOISE,
        negative_shift=detr.DENOISING.NEGATIVE_SHIFT,
        padding_value=detr.DENOISING.PADDING_VALUE,
        eps=detr.HEADS.LOGIT_EPS,
    )
