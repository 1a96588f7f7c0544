"""Reads a weight file of any supported format into a `Weights` record."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from detectron2.config import CfgNode
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..config_loader import flatten_settings
from ..errors import UnreadableCheckpoint, UserError
from ..modeling.classes import COCO_CLASSES, COCO_PANOPTIC_CLASSES, NUSCENES_CLASSES
from . import files
from .convert import State, convert_caffe2_resnet, convert_state_dict, detect_layout
from .layouts import HEADS, MASK_HEAD, PETR_LAYOUT
from .realtime_layouts import RF_DETR_LAYOUT
from .transformers_config import TRANSLATORS, translate_config

FORMAT_VERSION = 1
# Values for checkpoints that predate a key, where the earlier behaviour differs from the current default.
_ADDED_SETTINGS = {"INPUT.BIT_DEPTH": 16}
# Some COCO detectors on the Hub spell six classes as Pascal VOC does.
_VOC_SPELLINGS = {"motorbike": "motorcycle", "aeroplane": "airplane", "sofa": "couch", "pottedplant": "potted plant"}
_VOC_SPELLINGS |= {"diningtable": "dining table", "tvmonitor": "tv"}
_CAFFE2_SETTINGS = {
    "INPUT.FORMAT": "BGR",
    "MODEL.PIXEL_MEAN": [103.53, 116.28, 123.675],
    "MODEL.PIXEL_STD": [1.0, 1.0, 1.0],
    "MODEL.RESNETS.STRIDE_IN_1X1": True,
}


@dataclass(frozen=True)
class Weights:
    source: str
    origin: str  # the code base that wrote the file, for messages
    state: State  # with this project's key names if `is_detector`; otherwise possibly with the backbone's names
    is_detector: bool
    class_names: list[str] = field(default_factory=list)  # empty if the file stores no class names
    settings: dict[str, Any] = field(default_factory=dict)  # flattened config values that the file specifies
    base_config: str | None = None  # the shipped config that `settings` override, if they are incomplete
    contents: dict[str, Any] = field(default_factory=dict)  # the full contents, for a detr2proj checkpoint

    @property
    def path(self) -> Path:
        return files.locate_file(self.source)

    def list_differences(self, cfg: CfgNode, key_filter: Callable[[str], object]) -> list[str]:
        """Returns one message for each key that passes `key_filter` and whose stored value differs from `cfg`."""
        current = dump_settings(cfg)
        return [
            f"{key} is {current[key]!r}, but the checkpoint was trained with {value!r}"
            for key, value in self.settings.items()
            if key_filter(key) and current.get(key, value) != value
        ]


def dump_settings(cfg: CfgNode) -> dict[str, Any]:
    """Flattens `cfg` in the form that a checkpoint stores: tuples become lists."""
    return flatten_settings(yaml.safe_load(cfg.dump()))


def read_detector(source: str) -> Weights:
    """Returns `read_weights(source)`. Raises `UserError` if `source` is empty or contains only a backbone."""
    remedy = "Set MODEL.WEIGHTS to a trained detector, such as a run's model_final.pth."
    if not source:
        raise UserError(f"There are no weights to load. {remedy}")
    weights = read_weights(source)
    if not weights.is_detector:
        raise UserError(f"'{source}' contains no detector weights; it was identified as {weights.origin}. {remedy}")
    return weights


def read_weights(source: str) -> Weights:
    contents = files.read_source(source)
    if isinstance(contents, dict) and "format_version" in contents:
        weights = _parse_native_checkpoint(source, contents)
    else:
        weights = _convert_external_checkpoint(source, contents)
    tensors = [*weights.state.values(), *tree_leaves(weights.contents.get("trainer"))]
    if not all(tensor.isfinite().all() for tensor in tensors if isinstance(tensor, Tensor)):
        raise UnreadableCheckpoint(f"'{source}' contains non-finite values: its training diverged.")
    return weights


def _convert_external_checkpoint(source: str, contents: Any) -> Weights:
    state = None
    if isinstance(contents, dict):
        state = next((contents[key] for key in ("model", "blobs", "state_dict") if key in contents), contents)
    if isinstance(state, dict):
        state = {key: torch.tensor(value) if isinstance(value, np.ndarray) else value for key, value in state.items()}
    if not (state and isinstance(state, dict) and all(isinstance(value, Tensor) for value in state.values())):
        raise UserError(f"'{source}' contains no state dict, either at the top level or under 'model' or 'state_dict'.")
    if "conv1_w" in state:
        return Weights(source, "a Caffe2 ResNet", convert_caffe2_resnet(state), False, settings=_CAFFE2_SETTINGS)
    state = {key.removeprefix("module."): tensor for key, tensor in state.items()}
    layout = detect_layout(state)
    is_transformers = layout is RF_DETR_LAYOUT or any(key.startswith("model.") for key in state)
    config = _read_transformers_config(source) if is_transformers else None
    if layout is None or not layout.is_detector:
        return Weights(source, "a backbone" if layout is None else layout.name, state, is_detector=False)

    # D-FINE stores two of its settings as weights.
    constants = {name: float(state[key]) for name in ("reg_scale", "up") if (key := f"model.decoder.{name}") in state}
    state = convert_state_dict(state, layout)
    channel_count = len(state.get(f"{HEADS}.classes.0.bias", ()))
    if config is not None:
        return _convert_transformers_weights(source, layout.name, state, config | constants)
    if layout is PETR_LAYOUT:
        if "message_hub" in contents or "mmengine_version" in contents.get("meta", {}):
            raise UserError(f"'{source}' is from mmdetection3d 1.x, whose box code differs from the official PETR's.")
        return Weights(source, layout.name, state, True, list(NUSCENES_CLASSES))
    settings: dict[str, Any] = {}
    if hasattr(contents.get("args"), "dilation"):  # the checkpoint has no other record of the res5 dilation (DC5)
        settings["MODEL.RESNETS.RES5_DILATION"] = 2 if contents["args"].dilation else 1
    if layout.rules and channel_count in (133, 251) and any(key.startswith(MASK_HEAD) for key in state):
        # DETR indexes channels by COCO id; Mask DINO's channels are contiguous
        settings["MODEL.DETR.COCO_PANOPTIC_CHANNELS"] = channel_count == 251
        settings["MODEL.DETR.STUFF_CLASSES"] = list(COCO_PANOPTIC_CLASSES.values())[len(COCO_CLASSES) :]
        return Weights(source, layout.name, state, True, list(COCO_PANOPTIC_CLASSES.values()), settings)
    if not layout.rules or channel_count not in (80, 91, 92):  # COCO channel counts: detrex, official, DETR
        return Weights(source, layout.name, state, True, [], settings)
    settings["MODEL.DETR.COCO_CHANNELS"] = channel_count > 80
    return Weights(source, layout.name, state, True, list(COCO_CLASSES.values()), settings)


def _parse_native_checkpoint(source: str, contents: dict[str, Any]) -> Weights:
    if contents["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"'{source}' has format version {contents['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade detr2proj."
        )
    settings = _ADDED_SETTINGS | flatten_settings(yaml.safe_load(contents["config"]))
    return Weights(source, "detr2proj", contents["model"], True, contents["class_names"], settings, None, contents)


def _read_transformers_config(source: str) -> dict[str, Any] | None:
    """Returns the config.json beside the weights, if there is one, with the "size" of preprocessor_config.json."""
    if (config := files.read_sibling_json(source, "config.json")) is None:
        return None
    if config.get("model_type", "detr") not in TRANSLATORS:
        raise UserError(
            f"'{source}' is a transformers model of type '{config['model_type']}', which is not supported. "
            f"Supported types: {', '.join(TRANSLATORS)}."
        )
    size = (files.read_sibling_json(source, "preprocessor_config.json") or {}).get("size")
    return config | {"size": size if isinstance(size, dict) else None}


def _convert_transformers_weights(source: str, origin: str, state: State, config: dict[str, Any]) -> Weights:
    base_config, settings = translate_config(source, config, state)
    if base_config == "rf_detr_s.yaml":  # blocks after the last output have no effect
        depth = max(config["backbone_config"]["out_indices"])
        blocks = {key: re.match(r"backbone\.blocks\.(\d+)", key) for key in state}
        state = {key: state[key] for key, match in blocks.items() if not match or int(match[1]) < depth}
    if config.get("with_box_refine"):  # one head per layer, but transformers saves tied heads only once
        first_heads = [key for key in state if re.match(rf"{HEADS}\.\w+\.0\.", key)]
        layers = range(1, config["decoder_layers"])
        state = {key.replace(".0.", f".{layer}.", 1): state[key] for key in first_heads for layer in layers} | state
    names = [name for _, name in sorted((int(i), name) for i, name in config.get("id2label", {}).items())]
    is_coco = len(names) == 91 and all(names[channel] == name for channel, name in COCO_CLASSES.items())
    if len(names) == len(COCO_CLASSES) and [_VOC_SPELLINGS.get(name, name) for name in names] == [
        *COCO_CLASSES.values()
    ]:
        names = list(COCO_CLASSES.values())
    # excludes DETR's "no object" channel
    num_classes = len(state[f"{HEADS}.classes.0.bias"]) - (base_config == "detr_r50.yaml")
    settings["MODEL.DETR.COCO_CHANNELS"] = is_coco
    names = list(COCO_CLASSES.values()) if is_coco else names or [f"LABEL_{i}" for i in range(num_classes)]
    return Weights(source, origin, state, True, names, settings, base_config)
