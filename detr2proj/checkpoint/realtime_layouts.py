"""The weight names of RT-DETR, D-FINE, RF-DETR and their pretrained backbones. `layouts` describes the rules."""

import re

from .layouts import (
    DECODER,
    DEFORMABLE_NAMES,
    DENSE_NAMES,
    HEAD_RULES,
    HEADS,
    LABELS,
    NECK,
    POSITION,
    QUERIES,
    UNPACKED_NAMES,
    Layout,
    Rules,
    State,
    build_submodule_rules,
    map_norm_names,
    prefix_attention_names,
)

FUSION = f"{NECK}.fusion"


def _build_unit_rules(source: str, target: str, names: tuple[str, str] = ("conv", "norm")) -> Rules:
    """Returns the rules for a convolution and its norm, which are the children `names` of `source`."""
    return [(rf"{source}\.{old}\.", f"{target}.{new}.") for old, new in zip(names, ("conv", "norm"), strict=True)]


def _build_resnet_vd_rules() -> Rules:
    prefix, names = r"model\.backbone\.model\.", ("convolution", "normalization")
    rules = _build_unit_rules(rf"{prefix}embedder\.embedder\.(\d)", r"backbone.stem.\1", names)
    for stage in range(4):
        source, target = rf"{prefix}encoder\.stages\.{stage}\.layers\.(\d+)", rf"backbone.res{stage + 2}.\1"
        rules += _build_unit_rules(rf"{source}\.layer\.(\d)", rf"{target}.layers.\2", names)
        rules += _build_unit_rules(rf"{source}\.shortcut(?:\.1)?", f"{target}.shortcut", names)
    return rules


def _build_timm_resnet_d_rules() -> Rules:
    stem = [(r"conv1\.0", r"conv1\.1"), (r"conv1\.3", r"conv1\.4"), (r"conv1\.6", "bn1")]
    rules = [
        (rf"{old}\.", f"backbone.stem.{index}.{new}.")
        for index, names in enumerate(stem)
        for old, new in zip(names, ("conv", "norm"), strict=True)
    ]
    for stage in range(4):
        source, target = rf"layer{stage + 1}\.(\d+)", rf"backbone.res{stage + 2}.\1"
        rules += _build_unit_rules(rf"{source}\.downsample", f"{target}.shortcut", ("1", "2"))
        for index in range(3):
            rules += _build_unit_rules(source, f"{target}.layers.{index}", (f"conv{index + 1}", f"bn{index + 1}"))
    return rules


def _build_dinov2_rules(prefix: str) -> Rules:
    block = rf"{prefix}encoder\.layer\.(\d+)"
    names = {rf"attention\.attention\.{name}": f"attention.{name}" for name in ("query", "key", "value")}
    return [
        (rf"{prefix}embeddings\.mask_token$", ""),
        (rf"{prefix}embeddings\.cls_token$", "backbone.class_token"),
        (rf"{prefix}embeddings\.position_embeddings$", "backbone.positions"),
        (rf"{prefix}embeddings\.patch_embeddings\.projection\.", "backbone.patch_embedding."),
        (rf"{prefix}layernorm\.", "backbone.norm."),
        (rf"{block}\.layer_scale1\.lambda1$", r"backbone.blocks.\1.attention_scale"),
        (rf"{block}\.layer_scale2\.lambda1$", r"backbone.blocks.\1.feed_forward_scale"),
        *build_submodule_rules(
            block,
            r"backbone.blocks.\1",
            names
            | {r"attention\.output\.dense": "attention.output", "norm1": "attention_norm", "norm2": "feed_forward_norm"}
            | {r"mlp\.fc1": "feed_forward.expand", r"mlp\.fc2": "feed_forward.contract"},
        ),
    ]


def _build_cross_stage_rules(source: str, target: str) -> Rules:
    """Returns the rules for a `CrossStageBlock`. `source` has exactly one capture group."""
    return [
        (rf"{source}\.conv1\.", f"{target}.entry."),
        (rf"{source}\.conv2\.", f"{target}.bypass."),
        (rf"{source}\.bottlenecks\.(\d+)\.conv1\.", rf"{target}.blocks.\2.conv3x3."),
        (rf"{source}\.bottlenecks\.(\d+)\.conv2\.", rf"{target}.blocks.\2.conv1x1."),
    ]


_FUSION_BLOCKS = [
    (rf"model\.encoder\.{old}_blocks\.(\d+)", rf"{FUSION}.{new}.\1")
    for old, new in (("fpn", "top_down"), ("pan", "bottom_up"))
]
_FEED_FORWARD = {"fc1": "feed_forward.expand", "fc2": "feed_forward.contract"}
_HYBRID_FAMILY = [
    (r"model\.decoder\.(?:up|reg_scale|layers\.\d+\.encoder_attn\.n(?:um)?_points_scale)$", ""),
    *_build_unit_rules(r"model\.encoder_input_proj\.(\d)", rf"{FUSION}.projections.\1", ("0", "1")),
    *_build_unit_rules(r"model\.decoder_input_proj\.(\d)", rf"{FUSION}.outputs.\1", ("0", "1")),
    *build_submodule_rules(
        r"model\.encoder\.encoder\.0\.layers\.0",
        f"{FUSION}.layer",
        _FEED_FORWARD
        | {"self_attn_layer_norm": "attention_norm", "final_layer_norm": "feed_forward_norm"}
        | prefix_attention_names("self_attn", "attention", UNPACKED_NAMES),
    ),
    (r"model\.encoder\.lateral_convs\.", f"{FUSION}.laterals."),
    (r"model\.encoder\.downsample_convs\.(\d)\.conv1\.", rf"{FUSION}.downsamplings.\1.0."),
    (r"model\.encoder\.downsample_convs\.(\d)\.conv2\.", rf"{FUSION}.downsamplings.\1.1."),
    (r"model\.encoder\.downsample_convs\.", f"{FUSION}.downsamplings."),
    *build_submodule_rules(
        r"model\.decoder\.layers\.(\d+)",
        DECODER,
        _FEED_FORWARD
        | map_norm_names("self_attn_layer_norm", r"(?:encoder_attn_layer_norm|gateway\.norm)", "final_layer_norm")
        | {r"gateway\.gate": "cross_attention_norm.gate"}
        | prefix_attention_names("self_attn", "self_attention", UNPACKED_NAMES)
        | prefix_attention_names("encoder_attn", "cross_attention", DEFORMABLE_NAMES),
    ),
    (r"model\.enc_output\.0\.", f"{QUERIES}.project."),
    (r"model\.enc_output\.1\.", f"{QUERIES}.project_norm."),
    (r"model\.enc_score_head\.", f"{QUERIES}.classes."),
    (r"model\.enc_bbox_head\.", f"{QUERIES}.boxes."),
    (r"model\.denoising_class_embed\.weight$", LABELS),
    (r"model\.decoder\.query_pos_head\.", f"{POSITION}.mlp."),
    (r"(?:model\.decoder\.)?class_embed\.", f"{HEADS}.classes."),
]
_RT_DETR = [
    *_build_resnet_vd_rules(),
    *(rule for source, target in _FUSION_BLOCKS for rule in _build_cross_stage_rules(source, f"{target}.block")),
    *((rf"{source}\.conv3\.", f"{target}.output.") for source, target in _FUSION_BLOCKS),
    (r"(?:model\.decoder\.)?bbox_embed\.", f"{HEADS}.boxes."),
    *_HYBRID_FAMILY,
]
_D_FINE = [
    *(
        (rf"model\.backbone\.model\.{source}(.*)\.{old}\.", rf"backbone.model.{target}\1.{new}.")
        for source, target in ((r"embedder\.", "stem."), (r"encoder\.stages\.", "stages_"))
        for old, new in (("convolution", "conv"), ("normalization", "bn"), ("lab", "lab"))
    ),
    *(
        rule
        for source, target in _FUSION_BLOCKS
        for stage in range(2)
        for rule in _build_cross_stage_rules(rf"{source}\.csp_rep{stage + 1}", f"{target}.stages.{stage}.0")
    ),
    *(
        (rf"{source}\.conv{index}\.", f"{target}.{name}.")
        for source, target in _FUSION_BLOCKS
        for index, name in enumerate(("entry", "stages.0.1", "stages.1.1", "output"), 1)
    ),
    (r"(?:model\.decoder\.)?bbox_embed\.", f"{HEADS}.bins."),
    (r"model\.decoder\.pre_bbox_head\.", f"{HEADS}.base_box."),
    (r"model\.decoder\.lqe_layers\.(\d+)\.reg_conf\.", rf"{HEADS}.quality.\1."),
    *_HYBRID_FAMILY,
]
_PROJECTOR = r"backbone\.0\.projector\.stages\.0"
_RF_DETR = [
    *_build_dinov2_rules(r"backbone\.0\.encoder\.encoder\."),
    *_build_unit_rules(rf"{_PROJECTOR}\.0\.cv1", f"{FUSION}.entry", ("conv", "bn")),
    *_build_unit_rules(rf"{_PROJECTOR}\.0\.cv2", f"{FUSION}.output", ("conv", "bn")),
    *_build_unit_rules(rf"{_PROJECTOR}\.0\.m\.(\d+)\.cv1", rf"{FUSION}.blocks.\1.0", ("conv", "bn")),
    *_build_unit_rules(rf"{_PROJECTOR}\.0\.m\.(\d+)\.cv2", rf"{FUSION}.blocks.\1.1", ("conv", "bn")),
    (rf"{_PROJECTOR}\.1\.", f"{FUSION}.norm."),
    *build_submodule_rules(
        r"transformer\.decoder\.layers\.(\d+)",
        DECODER,
        {"linear1": "feed_forward.expand", "linear2": "feed_forward.contract"}
        | map_norm_names("norm1", "norm2", "norm3")
        | prefix_attention_names("self_attn", "self_attention", DENSE_NAMES)
        | prefix_attention_names("cross_attn", "cross_attention", DEFORMABLE_NAMES),
    ),
    (r"transformer\.decoder\.ref_point_head\.", f"{POSITION}.mlp."),
    (r"transformer\.enc_output\.(\d+)\.", rf"{QUERIES}.replicas.\1.project."),
    (r"transformer\.enc_output_norm\.(\d+)\.", rf"{QUERIES}.replicas.\1.project_norm."),
    (r"transformer\.enc_out_class_embed\.(\d+)\.", rf"{QUERIES}.replicas.\1.classes."),
    (r"transformer\.enc_out_bbox_embed\.(\d+)\.", rf"{QUERIES}.replicas.\1.boxes."),
    *HEAD_RULES,
]


def _split_replicas(state: State) -> State:
    """Splits RF-DETR's query tables between its groups, of which the first becomes `main`."""
    pattern = re.compile(rf"(?<={QUERIES}\.)replicas\.(\d+)")
    state, count = dict(state), len({match[1] for key in state if (match := pattern.search(key))})
    for old, new in (("query_feat.weight", "content"), ("refpoint_embed.weight", "deltas")):
        tables = state.pop(old).tensor_split(count) if old in state and count else ()
        state |= {f"{QUERIES}.replicas.{index}.{new}": table for index, table in enumerate(tables)}

    def rename_replica(match: re.Match[str]) -> str:
        return f"replicas.{int(match[1]) - 1}" if int(match[1]) else "main"

    return {pattern.sub(rename_replica, key): tensor for key, tensor in state.items()}


RF_DETR_LAYOUT = Layout("RF-DETR", rf"{_PROJECTOR}\.0\.cv1\.", _RF_DETR, finalise=_split_replicas)
REALTIME_LAYOUTS = [
    RF_DETR_LAYOUT,
    Layout("transformers' D-FINE", r"model\.decoder\.pre_bbox_head\.", _D_FINE, may_share_heads=False),
    Layout("transformers' RT-DETR", r"model\.encoder_input_proj\.", _RT_DETR, may_share_heads=False),
    Layout("a DINOv2 ViT", r"encoder\.layer\.0\.layer_scale1\.", _build_dinov2_rules(""), is_detector=False),
    Layout("an ImageNet ResNet-D", r"conv1\.6\.weight", _build_timm_resnet_d_rules(), is_detector=False),
]
