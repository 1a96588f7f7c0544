"""Converts an external state dict to this project's key names. Only duplicate weights are dropped."""

import re

import torch
from detectron2.checkpoint.c2_model_loading import convert_basic_c2_names
from torch import Tensor

from ..errors import UserError
from .layouts import HEADS, LABELS, LAYOUTS, NECK, QUERIES, Layout, Rules
from .layouts import State as State
from .realtime_layouts import REALTIME_LAYOUTS

_OFFICIAL_HEAD_COUNT = 8  # a state dict does not record the attention head count


def detect_layout(state: State) -> Layout | None:
    layouts = (*REALTIME_LAYOUTS, *LAYOUTS)
    return next((layout for layout in layouts if any(re.match(layout.marker, key) for key in state)), None)


def convert_state_dict(state: State, layout: Layout) -> State:
    """Applies `layout.rules` to `state`. Keys that match no rule are unchanged, so that loading reports them."""
    if not layout.rules:
        return state
    converted: State = {}
    for key, tensor in state.items():
        new_key = _rename_key(key, layout.rules)
        if key.endswith("num_batches_tracked") or not new_key:  # a counter or a constant, not a weight
            continue
        for name, chunk in _split_tensor(new_key, tensor).items():
            if not torch.equal(converted.setdefault(name, chunk), chunk) and not chunk.isnan().any():
                raise UserError(f"'{key}' must equal another weight in the checkpoint, but their values differ.")
    converted = _reverse_levels(converted) if layout.reverses_levels else converted
    converted = _deduplicate_heads(converted) if layout.may_share_heads else converted
    if LABELS in converted and (classes := converted.get(f"{HEADS}.classes.0.bias")) is not None:
        converted[LABELS] = converted[LABELS][: len(classes)]  # DINO has an extra, unused row
    return layout.finalise(converted)


def convert_caffe2_resnet(state: State) -> State:
    """Converts Detectron2's MSRA backbones, whose batch norms are stored as a scale and a bias."""
    keys = [key for key in state if not key.endswith("_momentum") and not key.startswith(("fc1000", "pred"))]
    converted = dict(zip(convert_basic_c2_names(keys), map(state.__getitem__, keys), strict=True))
    for key in [key for key in converted if key.endswith("norm.weight")]:
        converted.setdefault(key.replace("weight", "running_mean"), torch.zeros_like(converted[key]))
        converted.setdefault(key.replace("weight", "running_var"), torch.full_like(converted[key], 1 - 1e-5))
    return converted


def _rename_key(key: str, rules: Rules) -> str:
    for pattern, replacement in rules:
        if match := re.match(pattern, key):
            return match.expand(replacement) + key[match.end() :]
    return key


def _split_tensor(name: str, tensor: Tensor) -> State:
    match = re.fullmatch(r"(.*)\{(.*)\}(.*)", name)
    if match is None:
        return {name: tensor}
    prefix, choices, suffix = match.groups()
    names = [prefix + choice + suffix for choice in choices.split(",")]
    axis = 0 if suffix else 1  # projections are concatenated by rows, embedding tables by columns
    return dict(zip(names, tensor.tensor_split(len(names), axis), strict=True))


def _reverse_levels(state: State) -> State:
    """Reorders deformable cross-attention's rows, which are [head, level, point, ...], to the finest level first."""
    level_count = len(state.get(f"{NECK}.level_embedding", [None]))
    return state | {
        key: tensor.unflatten(0, (_OFFICIAL_HEAD_COUNT, level_count, -1)).flip(1).flatten(0, 2)
        for key, tensor in state.items()
        if re.search(r"\.cross_attention\.(offsets|weights)\.", key)
    }


def _deduplicate_heads(state: State) -> State:
    """Moves the proposal head under `query_init`, and keeps one copy of heads that all layers share."""
    layers = {match[1] for key in state if (match := re.match(r"transformer\.decoder\.layers\.(\d+)", key))}
    state = {re.sub(rf"{HEADS}\.(\w+)\.{len(layers)}\.", rf"{QUERIES}.\1.", k): v for k, v in state.items()}
    first_layer_keys = {key: re.sub(rf"({HEADS}\.\w+)\.\d+", r"\1.0", key) for key in state}
    later_layer_keys = {key: first for key, first in first_layer_keys.items() if key != first}
    is_shared = all(first in state and torch.equal(state[key], state[first]) for key, first in later_layer_keys.items())
    return {key: tensor for key, tensor in state.items() if not (is_shared and key in later_layer_keys)}
