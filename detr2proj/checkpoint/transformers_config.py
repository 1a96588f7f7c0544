"""Translates the config.json of a transformers model to a shipped config and overrides."""

import math
from typing import Any

from ..errors import UserError
from ..modeling.backbones.resnet_vd import BLOCK_COUNTS
from .layouts import State
from .realtime_layouts import FUSION

Config = dict[str, Any]
Translation = tuple[str, dict[str, Any]]  # the name of a base config, and the settings that override it

_HGNET_SIZES = {(16, 16, 1024): 0, (24, 32, 1024): 1, (24, 32, 1536): 2, (24, 32, 2048): 3, (32, 48, 2048): 4}
_HGNET_SIZES |= {(32, 64, 2048): 5, (48, 96, 2048): 6}  # keyed by the stem's two widths and the last stage's width
# transformers 4 omits these values from a backbone's config.
_RESNET_DEFAULTS = {"depths": [3, 4, 6, 3], "layer_type": "bottleneck"}
_HGNET_DEFAULTS = {"stem_channels": [3, 32, 48], "stage_out_channels": [128, 512, 1024, 2048]}
_SIDE_MULTIPLE = 32
_HYBRID_DEFAULTS = {
    "activation_function": "silu",
    "encoder_activation_function": "gelu",
    "decoder_activation_function": "relu",
    "decoder_method": "default",
    "decoder_offset_scale": 0.5,
    "encoder_layers": 1,
    "normalize_before": False,
    "learn_initial_query": False,
    "use_focal_loss": True,
    "positional_encoding_temperature": 10000,
    "layer_norm_eps": 1e-5,
    "batch_norm_eps": 1e-5,
}


def translate_config(source: str, config: Config, state: State) -> Translation:
    """Translates `config`, whose "size" is the preprocessor's. `state` supplies the sizes that it only implies."""
    try:
        return TRANSLATORS[config.get("model_type", "detr")](source, config, state)
    except KeyError as error:
        raise UserError(f"'{source}' is not a complete transformers detector: it lacks {error}.") from error


def _check_values(source: str, config: Config, supported: Config) -> None:
    for key, value in supported.items():
        if config.get(key, value) != value:
            raise UserError(f"'{source}' has {key} '{config[key]}'; only '{value}' is supported.")


def _translate_decoder(config: Config, default_side: int) -> dict[str, Any]:
    """Returns the settings that the real-time models share. They stretch images to a square."""
    side = (config.get("size") or {}).get("height", default_side)
    return {
        "MODEL.DETR.HIDDEN_DIM": config["d_model"],
        "MODEL.DETR.FEED_FORWARD_DIM": config["decoder_ffn_dim"],
        "MODEL.DETR.DECODER.NUM_LAYERS": config["decoder_layers"],
        "MODEL.DETR.QUERIES.NUM": config["num_queries"],
        "INPUT.MIN_SIZE_TEST": side,
        "INPUT.MIN_SIZE_TRAIN": [
            side + _SIDE_MULTIPLE * step for step in range(-5, 6) if 2 * _SIDE_MULTIPLE * abs(step) < side
        ],
    }


def _translate_hybrid(source: str, config: Config, state: State, width_key: str) -> dict[str, Any]:
    """Returns the settings that RT-DETR and D-FINE share. `width_key` is a weight with FUSION_WIDTH outputs."""
    features = [f"res{stride.bit_length() - 1}" for stride in config["feat_strides"]]
    _check_values(source, config, _HYBRID_DEFAULTS | {"encode_proj_layers": [len(features) - 1]})
    points, block = config["decoder_n_points"], f"{FUSION}.top_down.0.{width_key}"
    return _translate_decoder(config, 640) | {
        "MODEL.DETR.IN_FEATURES": features,
        "MODEL.DETR.NUM_LEVELS": config["num_feature_levels"],
        "MODEL.DETR.NUM_HEADS": config["decoder_attention_heads"],
        "MODEL.DETR.DECODER.POINTS_PER_LEVEL": [points] * len(features) if isinstance(points, int) else points,
        "MODEL.DETR.HYBRID.DIM": config["encoder_hidden_dim"],
        "MODEL.DETR.HYBRID.NUM_HEADS": config["encoder_attention_heads"],
        "MODEL.DETR.HYBRID.FEED_FORWARD_DIM": config["encoder_ffn_dim"],
        "MODEL.DETR.HYBRID.FUSION_WIDTH": len(state[f"{block}.entry.conv.weight"]),
        "MODEL.DETR.HYBRID.FUSION_DEPTH": sum(key.startswith(block) and "conv3x3.conv" in key for key in state),
        "MODEL.DETR.HYBRID.NORM": "FrozenBN",
    }


def _translate_rt_detr(source: str, config: Config, state: State) -> Translation:
    backbone = _RESNET_DEFAULTS | config["backbone_config"]
    _check_values(source, backbone, {"downsample_in_first_stage": False, "downsample_in_bottleneck": False})
    depths = [depth for depth, counts in BLOCK_COUNTS.items() if list(counts) == backbone["depths"]]
    depths = [depth for depth in depths if (depth < 50) == (backbone["layer_type"] == "basic")]
    if not depths:
        raise UserError(f"'{source}' has the backbone depths {backbone['depths']}, which no standard ResNet has.")
    settings = {"MODEL.RESNETS.DEPTH": depths[0], "MODEL.RESNETS.NORM": "FrozenBN"}
    return "rtdetr_v2_s.yaml", _translate_hybrid(source, config, state, "block") | settings


def _translate_d_fine(source: str, config: Config, state: State) -> Translation:
    backbone = _HGNET_DEFAULTS | config["backbone_config"]
    widths = (*backbone["stem_channels"][1:], backbone["stage_out_channels"][-1])
    if widths not in _HGNET_SIZES:
        raise UserError(f"'{source}' has a backbone of widths {widths}, which no standard HGNetv2 has.")
    _check_values(source, config, {"eval_idx": -1, "max_num_bins": 32, "top_prob_values": 4})
    return "dfine_s.yaml", _translate_hybrid(source, config, state, "stages.0.0") | {
        "MODEL.TIMM.NAME": f"hgnetv2_b{_HGNET_SIZES[widths]}",
        "MODEL.DETR.HEADS.BIN_SCALE": float(abs(config["reg_scale"])),
        "MODEL.DETR.HEADS.BIN_LIMIT": float(2 * abs(config["up"])),
    }


def _translate_rf_detr(source: str, config: Config, state: State) -> Translation:
    backbone = config["backbone_config"]
    _check_values(source, config, {"activation_function": "silu", "decoder_activation_function": "relu"})
    _check_values(source, backbone, {"hidden_act": "gelu", "apply_layernorm": True, "layer_norm_eps": 1e-6})
    multiple = backbone["patch_size"] * backbone["num_windows"]
    return "rf_detr_s.yaml", _translate_decoder(config, math.ceil(backbone["image_size"] / multiple) * multiple) | {
        "MODEL.VIT.DIM": backbone["hidden_size"],
        "MODEL.VIT.NUM_HEADS": backbone["num_attention_heads"],
        "MODEL.VIT.PATCH_SIZE": backbone["patch_size"],
        "MODEL.VIT.GRID_SIZE": backbone["image_size"] // backbone["patch_size"],
        "MODEL.VIT.NUM_WINDOWS": backbone["num_windows"],
        "MODEL.VIT.GLOBAL_BLOCKS": backbone["out_indices"],
        "MODEL.DETR.IN_FEATURES": [f"block{index}" for index in backbone["out_indices"]],
        "MODEL.DETR.NUM_HEADS": config["decoder_self_attention_heads"],
        "MODEL.DETR.NUM_POINTS": config["decoder_n_points"],
        "MODEL.DETR.DECODER.CROSS_ATTENTION_HEADS": config["decoder_cross_attention_heads"],
        "MODEL.DETR.QUERIES.NUM_REPLICAS": config["group_detr"],
    }


def _translate_detr(source: str, config: Config, state: State) -> Translation:
    _check_values(source, config, {"activation_function": "relu", "position_embedding_type": "sine"})
    dilated = config.get("dilation") or (config.get("backbone_config") or {}).get("output_stride") == 16
    settings = {
        "MODEL.RESNETS.DEPTH": 101 if "backbone.res4.22.conv1.weight" in state else 50,
        "MODEL.RESNETS.RES5_DILATION": 2 if dilated else 1,
        "MODEL.DETR.HIDDEN_DIM": config["d_model"],
        "MODEL.DETR.FEED_FORWARD_DIM": config["decoder_ffn_dim"],
        "MODEL.DETR.NUM_HEADS": config["decoder_attention_heads"],
        "MODEL.DETR.ENCODER.NUM_LAYERS": config["encoder_layers"],
        "MODEL.DETR.DECODER.NUM_LAYERS": config["decoder_layers"],
        "MODEL.DETR.QUERIES.NUM": config["two_stage_num_proposals" if config.get("two_stage") else "num_queries"],
    }
    model_type = config.get("model_type", "detr")
    if model_type != "deformable_detr":
        return f"{model_type}_r50.yaml", settings
    level_count = config["num_feature_levels"]
    settings |= {
        "MODEL.DETR.NUM_LEVELS": level_count,
        "MODEL.DETR.IN_FEATURES": ["res3", "res4", "res5"] if level_count > 1 else ["res5"],
        "MODEL.DETR.NUM_POINTS": config["decoder_n_points"],
    }
    variant = "_two_stage" if config.get("two_stage") else "_refine" if config.get("with_box_refine") else ""
    return f"deformable_detr_r50{variant}.yaml", settings


TRANSLATORS = {
    **dict.fromkeys(["detr", "conditional_detr", "deformable_detr"], _translate_detr),
    **dict.fromkeys(["rt_detr", "rt_detr_v2"], _translate_rt_detr),
    "d_fine": _translate_d_fine,
    "rf_detr": _translate_rf_detr,
}
