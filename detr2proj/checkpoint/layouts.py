"""Rules that convert the weight names of other code bases to this project's names.

A rule is (pattern, replacement); the first whose pattern matches the start of a key rewrites that start.
`{a,b,c}` in a replacement splits the tensor evenly between those names. An empty name discards the tensor.
"""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

State = dict[str, Tensor]
Rules = list[tuple[str, str]]

NECK, QUERIES = "transformer.neck", "transformer.query_init"
ENCODER, DECODER = r"transformer.encoder.layers.\1", r"transformer.decoder.layers.\1"
HEADS, POSITION = "transformer.decoder.heads", "transformer.decoder.position"
LABELS = "transformer.denoising.label_embedding"
MASK_HEAD = "transformer.mask_head"


@dataclass(frozen=True)
class Layout:
    name: str
    marker: str  # matches at least one key of this layout, and no key of a later layout
    rules: Rules
    is_detector: bool = True
    reverses_levels: bool = False  # True if the cross-attention weights list the coarsest level first
    may_share_heads: bool = True  # True if equal heads in all layers mean one shared head
    finalise: Callable[[State], State] = dict  # applied after the rules


def _build_resnet_rules(prefix: str) -> Rules:
    rules = [(rf"{prefix}conv1\.", "backbone.stem.conv1."), (rf"{prefix}bn1\.", "backbone.stem.conv1.norm.")]
    for layer in range(1, 5):
        source, target = rf"{prefix}layer{layer}\.(\d+)\.", rf"backbone.res{layer + 1}.\1."
        rules += [
            (source + r"conv(\d)\.", target + r"conv\2."),
            (source + r"bn(\d)\.", target + r"conv\2.norm."),
            (source + r"downsample\.0\.", target + "shortcut."),
            (source + r"downsample\.1\.", target + "shortcut.norm."),
        ]
    return rules


def build_submodule_rules(source: str, target: str, names: dict[str, str]) -> Rules:
    return [(rf"{source}\.{old}[._](?=weight$|bias$)", f"{target}.{new}.") for old, new in names.items()]


def prefix_attention_names(source: str, target: str, names: dict[str, str]) -> dict[str, str]:
    return {rf"{source}\.{old}": f"{target}.{new}" for old, new in names.items()}


DENSE_NAMES = {"in_proj": "{query,key,value}", "out_proj": "output"}
_RCDA = {"in_proj": "{column_query,row_query,column_key,row_key,value}", "out_proj": "output"}
DEFORMABLE_NAMES = {
    "sampling_offsets": "offsets",
    "attention_weights": "weights",
    "value_proj": "value",
    "output_proj": "output",
}
_CONDITIONAL = {
    "qcontent": "query_content",
    "qpos": "query_position",
    "qpos_sine": "query_spatial",
    "kcontent": "key_content",
    "kpos": "key_position",
    "v": "value",
}
UNPACKED_NAMES = {"q_proj": "query", "k_proj": "key", "v_proj": "value", "(?:out|o)_proj": "output"}


def build_layer_rules(
    layer_pattern: str, feed_forward: tuple[str, str], encoder: dict[str, str], decoder: dict[str, str]
) -> Rules:
    """Returns the rules for the layers whose paths match `layer_pattern`, where `%s` is "encoder" or "decoder"."""
    shared = {feed_forward[0]: "feed_forward.expand", feed_forward[1]: "feed_forward.contract"}
    return [
        *build_submodule_rules(layer_pattern % "encoder" + r"\.(\d+)", ENCODER, shared | encoder),
        *build_submodule_rules(layer_pattern % "decoder" + r"\.(\d+)", DECODER, shared | decoder),
    ]


def map_norm_names(self_attention: str, cross_attention: str, feed_forward: str) -> dict[str, str]:
    return {
        self_attention: "self_attention_norm",
        cross_attention: "cross_attention_norm",
        feed_forward: "feed_forward_norm",
    }


def _build_official_layer_rules(encoder_attention: dict[str, str], decoder: dict[str, str]) -> Rules:
    return build_layer_rules(
        r"transformer\.%s[._]layers",
        (r"(?:ffn\.)?linear1", r"(?:ffn\.)?linear2"),
        {"norm1": "attention_norm", r"(?:ffn\.)?norm2": "feed_forward_norm"}
        | prefix_attention_names("self_attn", "attention", encoder_attention),
        decoder | prefix_attention_names("self_attn", "self_attention", DENSE_NAMES),
    )


# The head whose index equals the decoder layer count is the proposal head; `_deduplicate_heads` renames it.
HEAD_RULES = [
    (r"(?:transformer\.)?(?:decoder\.)?class_embed\.(\d+)\.", rf"{HEADS}.classes.\1."),
    (r"(?:transformer\.)?(?:decoder\.)?bbox_embed\.(\d+)\.", rf"{HEADS}.boxes.\1."),
    (r"class_embed\.", f"{HEADS}.classes.0."),
    (r"bbox_embed\.", f"{HEADS}.boxes.0."),
    (r"transformer\.decoder\.norm\.", f"{HEADS}.norm."),
]
_OFFICIAL = [
    *_build_resnet_rules(r"backbone\.(?:0\.)?body\."),
    (r"input_proj\.(\d+)\.0\.", rf"{NECK}.projections.\1.conv."),
    (r"input_proj\.(\d+)\.1\.", rf"{NECK}.projections.\1.norm."),
    (r"input_proj\.", f"{NECK}.projections.0.conv."),
    *HEAD_RULES,
]
_PROPOSALS = [
    (r"transformer\.level_embeds?$", f"{NECK}.level_embedding"),
    (r"transformer\.enc_output\.", f"{QUERIES}.project."),
    (r"transformer\.enc_output_norm\.", f"{QUERIES}.project_norm."),
    (r"transformer\.enc_out_class_embed\.", f"{QUERIES}.classes."),
    (r"transformer\.enc_out_bbox_embed\.", f"{QUERIES}.boxes."),
    (r"transformer\.pos_trans\.", f"{QUERIES}.embed.0."),
    (r"transformer\.pos_trans_norm\.", f"{QUERIES}.embed.1."),
    (r"(?:transformer\.tgt_embed|query_embed)\.weight$", f"{QUERIES}.content"),
    (r"transformer\.decoder\.ref_point_head\.", f"{POSITION}.mlp."),
    (r"label_enc\.weight$", LABELS),
]
_DEFORMABLE_FAMILY = [
    *_build_official_layer_rules(
        DEFORMABLE_NAMES,
        map_norm_names("norm2", "norm1", "norm3")
        | prefix_attention_names("cross_attn", "cross_attention", DEFORMABLE_NAMES),
    ),
    *_OFFICIAL,
    *_PROPOSALS,
]
_DENSE_FAMILY = [
    *_build_official_layer_rules(
        DENSE_NAMES,
        map_norm_names("norm1", "norm2", "norm3")
        | prefix_attention_names("(?:multihead|cross)_attn", "cross_attention", DENSE_NAMES)
        | {f"sa_{old}_proj": f"self_attention.{new}" for old, new in _CONDITIONAL.items()}
        | {f"ca_{old}_proj": f"cross_attention.{new}" for old, new in _CONDITIONAL.items()},
    ),
    *_OFFICIAL,
    (r"query_embed\.weight$", f"{QUERIES}.embedding"),
    (r"transformer\.decoder\.ref_point_head\.", f"{QUERIES}.point."),
    (r"transformer\.decoder\.query_scale\.", f"{POSITION}.scale."),
]
_ANCHOR = [
    *_build_official_layer_rules(
        _RCDA,
        map_norm_names("norm2", "norm1", r"ffn\.norm2")
        | prefix_attention_names("cross_attn", "cross_attention", _RCDA),
    ),
    *_OFFICIAL,
    (r"transformer\.pattern\.weight$", f"{QUERIES}.patterns"),
    (r"transformer\.position\.weight$", f"{QUERIES}.anchors"),
    *build_submodule_rules(r"transformer\.adapt_pos2d", f"{QUERIES}.embed.layers", {"0": "0", "2": "1"}),
    *build_submodule_rules(r"transformer\.adapt_pos1d", f"{NECK}.axes.mlp.layers", {"0": "0", "2": "1"}),
]
_ONE_STAGE_DEFORMABLE = [
    (r"query_embed\.weight$", QUERIES + ".{embedding,content}"),
    (r"transformer\.reference_points\.", f"{QUERIES}.point.layers.0."),
    *_DEFORMABLE_FAMILY,
]
_DETREX = [
    *build_layer_rules(
        r"transformer\.%s\.layers",
        (r"ffns\.0\.layers\.0\.0", r"ffns\.0\.layers\.1"),
        {r"norms\.0": "attention_norm", r"norms\.1": "feed_forward_norm"}
        | prefix_attention_names(r"attentions\.0", "attention", DEFORMABLE_NAMES),
        map_norm_names(r"norms\.0", r"norms\.1", r"norms\.2")
        | prefix_attention_names(r"attentions\.0\.attn", "self_attention", DENSE_NAMES)
        | prefix_attention_names(r"attentions\.1", "cross_attention", DEFORMABLE_NAMES),
    ),
    (r"neck\.convs\.", f"{NECK}.projections."),
    (r"neck\.extra_convs\.0\.", f"{NECK}.projections.3."),
    *HEAD_RULES,
    *_PROPOSALS,
]
_TRANSFORMERS_CONDITIONAL = {
    pattern: f"{target}.{new}"
    for prefix, module, target in (("sa", "self_attn", "self_attention"), ("ca", "encoder_attn", "cross_attention"))
    for old, new in _CONDITIONAL.items()
    for pattern in (f"{prefix}_{old}_proj", rf"{module}\.{old[0]}_{old[1:]}_proj")
}
_TRANSFORMERS = [
    *_build_resnet_rules(r"model\.backbone\.(?:conv_encoder\.)?model\."),
    *build_layer_rules(
        r"model\.%s\.layers",
        (r"(?:mlp\.)?fc1", r"(?:mlp\.)?fc2"),
        {"self_attn_layer_norm": "attention_norm", "final_layer_norm": "feed_forward_norm"}
        | prefix_attention_names("self_attn", "attention", UNPACKED_NAMES | DEFORMABLE_NAMES),
        map_norm_names("self_attn_layer_norm", "encoder_attn_layer_norm", "final_layer_norm")
        | prefix_attention_names("self_attn", "self_attention", UNPACKED_NAMES)
        | prefix_attention_names("encoder_attn", "cross_attention", UNPACKED_NAMES | DEFORMABLE_NAMES)
        | _TRANSFORMERS_CONDITIONAL,
    ),
    (r"model\.input_projection\.", f"{NECK}.projections.0.conv."),
    (r"model\.query_position_embeddings\.weight$", f"{QUERIES}.embedding"),
    (r"model\.decoder\.layernorm\.", f"{HEADS}.norm."),
    (r"model\.decoder\.ref_point_head\.", f"{QUERIES}.point."),
    (r"model\.decoder\.query_scale\.", f"{POSITION}.scale."),
    (r"class_labels_classifier\.", f"{HEADS}.classes.0."),
    (r"bbox_predictor\.", f"{HEADS}.boxes.0."),
]
# Outside its layers, transformers' Deformable DETR has the official names under another prefix.
_TRANSFORMERS_DEFORMABLE = [
    (r"model\.query_position_embeddings\.weight$", QUERIES + ".{embedding,content}"),
    *_TRANSFORMERS,
    *(
        (pattern.replace("transformer", "model").replace("input_proj", r"model\.input_proj"), replacement)
        for pattern, replacement in _ONE_STAGE_DEFORMABLE
    ),
]
_DETR_PANOPTIC = [
    *((rf"detr\.{pattern}", replacement) for pattern, replacement in _DENSE_FAMILY),
    *build_submodule_rules("bbox_attention", MASK_HEAD, {"q_linear": "query", "k_linear": "key"}),
    *build_submodule_rules(
        "mask_head",
        MASK_HEAD,
        {"lay1": "stem", "gn1": "stem_norm", "out_lay": "output"}
        | {f"{old}{n + 2}": f"blocks.{n}.{new}" for n in range(4) for old, new in (("lay", "conv"), ("gn", "norm"))}
        | {f"adapter{n + 1}": f"adapters.{n}" for n in range(3)},
    ),
]
_PIXEL_DECODER, _PREDICTOR = r"sem_seg_head\.pixel_decoder", r"sem_seg_head\.predictor"
_MASK_DINO = [
    (r"criterion\.empty_weight$", ""),
    (rf"{_PREDICTOR}\.(?:_bbox_embed|(?:decoder\.)?bbox_embed\.\d+)\.", f"{HEADS}.boxes.0."),
    (rf"{_PREDICTOR}\.decoder_norm\.", f"{HEADS}.norm."),
    (rf"{_PREDICTOR}\.mask_embed\.", f"{MASK_HEAD}.embed."),
    *build_submodule_rules(
        _PIXEL_DECODER,
        MASK_HEAD,
        {"adapter_1": "adapter.conv", r"adapter_1\.norm": "adapter.norm", "mask_features": "output"}
        | {"layer_1": "fusion.conv", r"layer_1\.norm": "fusion.norm"},
    ),
    # The other keys have DINO's names, under two prefixes. The predictor's keys omit "transformer".
    *((rf"{_PIXEL_DECODER}\.{pattern}", replacement) for pattern, replacement in _DEFORMABLE_FAMILY),
    *((_PREDICTOR + r"\." + pattern.removeprefix(r"transformer\."), new) for pattern, new in _DEFORMABLE_FAMILY),
]
_PETR_HEAD = "pts_bbox_head"
_PETR = [
    (r"img_backbone\.layer3\.(\d+)\.conv2\.conv_offset\.", r"backbone.res4.\1.conv2_offset."),
    (r"img_backbone\.layer4\.(\d+)\.conv2\.conv_offset\.", r"backbone.res5.\1.conv2_offset."),
    *_build_resnet_rules(r"img_backbone\."),
    (r"img_neck\.lateral_convs\.(\d)\.conv\.", rf"{NECK}.fusion.laterals.\1."),
    (r"img_neck\.fpn_convs\.0\.conv\.", f"{NECK}.fusion.output."),
    (rf"{_PETR_HEAD}\.code_weights$", ""),
    (rf"{_PETR_HEAD}\.input_proj\.", f"{NECK}.projection."),
    (rf"{_PETR_HEAD}\.reference_points\.weight$", f"{QUERIES}.anchors"),
    (rf"{_PETR_HEAD}\.transformer\.decoder\.post_norm\.", f"{HEADS}.norm."),
    (rf"{_PETR_HEAD}\.cls_branches\.\d+\.6\.", f"{HEADS}.classes.0."),
    (rf"{_PETR_HEAD}\.cls_branches\.\d+\.", f"{HEADS}.tower."),
    *(
        (rf"{_PETR_HEAD}\.{old}\.{2 * index}\.", f"{new}.layers.{index}.")
        for old, new in (
            (r"reg_branches\.\d+", f"{HEADS}.boxes.0"),
            ("position_encoder", f"{NECK}.geometry_mlp"),
            ("adapt_pos3d", f"{NECK}.index_mlp"),
            ("query_embedding", f"{QUERIES}.embed"),
        )
        for index in range(3)
    ),
    *build_layer_rules(
        rf"{_PETR_HEAD}\.transformer\.%s\.layers",
        (r"ffns\.0\.layers\.0\.0", r"ffns\.0\.layers\.1"),
        {},
        map_norm_names(r"norms\.0", r"norms\.1", r"norms\.2")
        | prefix_attention_names(r"attentions\.0\.attn", "self_attention", DENSE_NAMES)
        | prefix_attention_names(r"attentions\.1\.attn", "cross_attention", DENSE_NAMES),
    ),
]


def _flatten_position_kernels(state: State) -> State:
    """PETR stores its position MLPs as 1x1 convolutions."""
    return {key: tensor.flatten(1) if "_mlp." in key and tensor.ndim == 4 else tensor for key, tensor in state.items()}


PETR_LAYOUT = Layout("PETR", rf"{_PETR_HEAD}\.position_encoder\.", _PETR, finalise=_flatten_position_kernels)
LAYOUTS = [
    PETR_LAYOUT,
    Layout("detr2proj", r"transformer\.neck\.", []),
    Layout("transformers' DETR or Conditional DETR", r"class_labels_classifier\.", _TRANSFORMERS),
    Layout("transformers' Deformable DETR", r"model\.level_embed", _TRANSFORMERS_DEFORMABLE),
    Layout("DETR with a mask head", r"bbox_attention\.", _DETR_PANOPTIC),
    Layout("Mask DINO", rf"{_PREDICTOR}\.enc_output", _MASK_DINO, reverses_levels=True),
    Layout("detrex's DINO", r"transformer\.decoder\.layers\.0\.attentions\.", _DETREX),
    Layout("Anchor DETR", r"transformer\.decoder_layers\.", _ANCHOR),
    Layout("Deformable DETR", r"transformer\.reference_points\.", _ONE_STAGE_DEFORMABLE),
    Layout("two-stage Deformable DETR, H-DETR or DINO", r"transformer\.enc_output", _DEFORMABLE_FAMILY),
    Layout("DETR or Conditional DETR", r"transformer\.decoder\.layers\.", _DENSE_FAMILY),
    Layout("an ImageNet ResNet", r"layer1\.0\.conv1\.", _build_resnet_rules(""), is_detector=False),
    Layout("a Detectron2 ResNet", r"stem\.conv1\.norm\.", [(r"(stem|res\d)\.", r"backbone.\1.")], is_detector=False),
]
