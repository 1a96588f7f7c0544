"""Loads weights into a model and checks every key and shape. On a mismatch the model is not modified."""

import logging
import re
from collections.abc import Iterable
from typing import Any

import torch
from detectron2.config import CfgNode
from torch import nn

from ..errors import UserError
from ..modeling.classes import list_class_channels
from .convert import State, convert_state_dict, detect_layout
from .layouts import LABELS, MASK_HEAD, QUERIES
from .prefixes import find_covering_prefixes, select_keys
from .weights import Weights

logger = logging.getLogger(__name__)

_PLUGIN, _CRITERION = "transformer.decoder.plugin.", "criterion."
_REPLICAS = f"{QUERIES}.replicas."
_PER_CLASS_KEYS = re.compile(rf"transformer\..*\bclasses\.|{LABELS}")  # one row for each channel of the head
_QUERY_TABLES = re.compile(rf"{QUERIES}\.(main\.|replicas\.\d+\.)?(content|embedding|anchors|deltas)")
# Settings that change predictions without changing the names or shapes of weights.
_SHAPE_INDEPENDENT_KEYS = re.compile(
    r"INPUT\.FORMAT|MODEL\.(PIXEL_|TIMM\.ZERO)|MODEL\.RESNETS\.(RES5_DILATION|STRIDE_IN_1X1)"
    r"|MODEL\.DETR\.(CUSTOM|NUM_HEADS|IMAGE_POSITION|DECODER\.REFINE|HEADS\.LOGIT_EPS|EASE\.RENORMALISE)"
    r"|MODEL\.DETR\.QUERIES\.(NUM$|CLASS_AGNOSTIC|TOKEN_CONTENT|BOXES_FROM_MASKS)|MODEL\.DETR\.(PADDING_MASK|HEADS\.NAME)"
    r"|MODEL\.VIT\.(NUM_HEADS|NUM_WINDOWS|GLOBAL_BLOCKS)|MODEL\.DETR\.(BOX_CODER|HEADS\.BIN_|HYBRID\.NUM_HEADS)"
    r"|MODEL\.DETR\.DECODER\.(POSITION|CROSS_ATTENTION_HEADS|POINTS_PER_LEVEL)|MODEL\.DETR\.BOX3D\."
)


def load_detector(model: nn.Module, cfg: CfgNode, weights: Weights) -> None:
    """Loads weights for evaluation or resuming. `model` and `cfg` must match those used in training."""
    # The optional weights are used only in training.
    if mismatches := _list_mismatches(model.state_dict(), weights.state, optional=(LABELS, _CRITERION, _REPLICAS)):
        raise _create_mismatch_error(weights, mismatches)
    differences = weights.list_differences(cfg, _SHAPE_INDEPENDENT_KEYS.match)
    names = list(cfg.MODEL.DETR.CLASS_NAMES)
    if names and weights.class_names and names != weights.class_names:
        differences.append(
            f"the classes are {_format_name_list(names)}, "
            f"but the checkpoint's are {_format_name_list(weights.class_names)}"
        )
    if differences:
        raise _create_mismatch_error(weights, differences)
    model.load_state_dict(weights.state, strict=False)
    logger.info(f"Loaded '{weights.source}' ({weights.origin}).")


def load_for_training(model: nn.Module, cfg: CfgNode, weights: Weights) -> None:
    """Loads a complete backbone or detector from `weights` into `model`, except for MODEL.SKIP_WEIGHTS.

    The classes, query count, plug-in and denoising may differ between the two, and either may lack a mask head.
    """
    initial, prefixes = model.state_dict(), cfg.MODEL.SKIP_WEIGHTS
    if weights.is_detector:
        expected, state = initial, _resize_query_tables(initial, _remap_class_weights(initial, cfg, weights))
    else:
        if weights.list_differences(cfg, _SHAPE_INDEPENDENT_KEYS.match):
            overrides = " ".join(f'{key} "{value}"' for key, value in weights.settings.items())
            raise UserError(f"'{weights.source}' is {weights.origin}, which needs these overrides: {overrides}")
        expected = {key: tensor for key, tensor in initial.items() if key.startswith("backbone.")}
        state = _convert_backbone_state(model.get_submodule("backbone"), weights.state)
        state = {key: tensor for key, tensor in expected.items() if ".conv2_offset." in key} | state  # start at 0
        logger.info("The checkpoint contains only a backbone: the transformer and the heads start untrained.")
    skipped_keys = select_keys(initial.keys() | state.keys(), prefixes)
    required, loaded = (
        {key: state_dict[key] for key in state_dict if key not in skipped_keys} for state_dict in (expected, state)
    )
    both_have_masks = all(any(key.startswith(MASK_HEAD) for key in keys) for keys in (required, loaded))
    optional = (LABELS, _PLUGIN, _CRITERION, _REPLICAS, *[MASK_HEAD] * (not both_have_masks))
    if mismatches := _list_mismatches(required, loaded, optional):
        mismatched_keys = [key for keys in _find_mismatched_keys(required, loaded, optional).values() for key in keys]
        value = [*prefixes, *find_covering_prefixes(mismatched_keys, required.keys() & loaded.keys())]
        remedy = f'To reinitialise these weights and load the others, add: MODEL.SKIP_WEIGHTS "{value}"'
        raise _create_mismatch_error(weights, mismatches, remedy)
    if cfg.MODEL.DETR.MASKS.FREEZE_DETECTOR:
        _check_frozen_weights(initial.keys() - loaded.keys(), cfg, weights)
    new_keys, unused_keys = expected.keys() - loaded.keys(), state.keys() - (expected.keys() & loaded.keys())
    for description, keys in (("are newly initialised", new_keys), ("are not used", unused_keys)):
        if keys:
            logger.info(f"These weights {description}: {_format_name_list(sorted(keys))}")
    model.load_state_dict({key: loaded.get(key, tensor) for key, tensor in initial.items()})


def _check_frozen_weights(new_keys: Iterable[str], cfg: CfgNode, weights: Weights) -> None:
    untrained = [key for key in sorted(new_keys) if not key.startswith((MASK_HEAD, _CRITERION))]
    untrained += [
        f"class '{name}'" for name in cfg.MODEL.DETR.CLASS_NAMES if name not in (weights.class_names or [name])
    ]
    if untrained:
        raise UserError(
            f"MODEL.DETR.MASKS.FREEZE_DETECTOR would freeze weights that '{weights.source}' lacks: "
            f"{_format_name_list(untrained)}. Set it to False, or first train a box model on these classes."
        )


def _convert_backbone_state(backbone: Any, state: State) -> State:
    """Converts an ImageNet model's weights to the detector's key names, and drops its classifier."""
    if hasattr(backbone, "convert_state_dict"):
        return {f"backbone.{key}": tensor for key, tensor in backbone.convert_state_dict(state).items()}
    layout = detect_layout(state)
    state = {key: tensor for key, tensor in state.items() if not key.startswith(("fc.", "stem.fc.", "linear."))}
    state = state if layout is None else convert_state_dict(state, layout)
    if hasattr(backbone, "adapt_pretrained_state"):
        state = backbone.adapt_pretrained_state({key.removeprefix("backbone."): value for key, value in state.items()})
        return {f"backbone.{key}": tensor for key, tensor in state.items()}
    unused_stages = tuple(f"backbone.res{n}." for n in range(2, 6) if not hasattr(backbone, f"res{n}"))
    return {key: tensor for key, tensor in state.items() if not key.startswith(unused_stages)}


def _remap_class_weights(expected: State, cfg: CfgNode, weights: Weights) -> State:
    """Copies per-class rows by class name. The rows of new classes keep their initial values."""
    detr, old_names = cfg.MODEL.DETR, weights.class_names
    old_settings = {key.removeprefix("MODEL.DETR."): value for key, value in weights.settings.items()}
    old_channels = list_class_channels(len(old_names), old_settings)
    old_channel_by_name = dict(zip(old_names, old_channels, strict=True))
    new_channel_by_name = dict(zip(detr.CLASS_NAMES, list_class_channels(detr.NUM_CLASSES, detr), strict=False))
    keys = [key for key in weights.state if _PER_CLASS_KEYS.match(key) and key in expected]
    same_shapes = all(weights.state[key].shape == expected[key].shape for key in keys)
    if same_shapes and (
        old_channel_by_name == new_channel_by_name or not old_channel_by_name or not new_channel_by_name
    ):
        return weights.state

    shared_names = [name for name in new_channel_by_name if name in old_channel_by_name]
    if dropped_names := [name for name in old_channel_by_name if name not in new_channel_by_name]:
        logger.warning(
            "The training data lacks these classes of the checkpoint, so they are removed from the model: "
            f"{_format_name_list(dropped_names, 10)}."
        )
    state = dict(weights.state)
    for key in keys:
        source, target = state[key], expected[key].clone().cpu()
        if source.shape[1:] != target.shape[1:]:
            continue  # a different width is reported later as a shape mismatch
        rows = {new_channel_by_name[name]: old_channel_by_name[name] for name in shared_names}
        if key.startswith(QUERIES) and detr.QUERIES.CLASS_AGNOSTIC:
            rows = {0: 0}  # objectness
        if len(target) > max(new_channel_by_name.values(), default=len(target)) + 1:
            rows[-1] = -1  # "no object"
        target[list(rows)] = source[list(rows.values())].to(target.dtype)
        state[key] = target
    logger.info(
        f"The classes differ from the checkpoint's: kept the rows of {_format_name_list(shared_names) or 'none'} "
        f"and reset the others in {_format_name_list(keys)}."
    )
    return state


def _resize_query_tables(expected: State, state: State) -> State:
    """Resizes each query table: truncates the checkpoint's rows, or appends the model's initial rows."""
    state = dict(state)
    for key in filter(_QUERY_TABLES.fullmatch, expected):
        if key in state and state[key].shape[1:] == expected[key].shape[1:]:
            old_count, new_count = len(state[key]), len(expected[key])
            state[key] = torch.cat([state[key][:new_count], expected[key][old_count:].cpu()])
            if old_count != new_count:
                logger.info(
                    f"{key} has {new_count} rows and the checkpoint has {old_count}: "
                    f"loaded the first {min(old_count, new_count)}."
                )
    return state


def _find_mismatched_keys(expected: State, actual: State, optional: tuple[str, ...]) -> dict[str, list[str]]:
    """Groups keys by mismatch type. A key with a prefix in `optional` may be absent from `expected` or `actual`."""
    return {
        "missing": [key for key in expected if key not in actual and not key.startswith(optional)],
        "not in the model": [key for key in actual if key not in expected and not key.startswith(optional)],
        "shape mismatch": [key for key in actual if key in expected and actual[key].shape != expected[key].shape],
    }


def _list_mismatches(expected: State, actual: State, optional: tuple[str, ...]) -> list[str]:
    def describe_key(key: str) -> str:
        if key not in expected or key not in actual:
            return key
        return f"{key} ({list(actual[key].shape)}, the model has {list(expected[key].shape)})"

    keys_by_kind = _find_mismatched_keys(expected, actual, optional)
    return [f"{kind}: {_format_name_list(map(describe_key, keys))}" for kind, keys in keys_by_kind.items() if keys]


def _create_mismatch_error(weights: Weights, reasons: list[str], *extra_remedies: str) -> UserError:
    heading = f"The checkpoint '{weights.source}' ({weights.origin}) does not match this config."
    remedy = "Use the config that it was trained with, or set MODEL.WEIGHTS to weights for this config."
    return UserError("\n".join([heading, *(f"  {reason}" for reason in reasons), remedy, *extra_remedies]))


def _format_name_list(names: Iterable[str], max_count: int = 4) -> str:
    names = list(names)
    return ", ".join(names[:max_count]) + (f" and {len(names) - max_count} more" if len(names) > max_count else "")
