"""Reads YAML files and applies `KEY VALUE` overrides."""

import difflib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from detectron2.config import CfgNode, get_cfg

from .config import add_detr_config
from .errors import UserError

CONFIGS = Path(__file__).parent / "configs"
# For a key that can be derived from the data: the key that enables this, and the value that disables it.
DERIVING_KEYS = {
    "MODEL.DETR.QUERIES.NUM": ("MODEL.DETR.QUERIES.GROW", False),
    "INPUT.MIN_SIZE_TRAIN": ("INPUT.AUTO_SIZE.OBJECT_SIZE", 0),
    "INPUT.MIN_SIZE_TEST": ("INPUT.AUTO_SIZE.OBJECT_SIZE", 0),
    "SOLVER.EPOCHS": ("SOLVER.MAX_MEGAPIXELS", 0.0),
    "TEST.EVAL_PERIOD": ("TEST.EVAL_COUNT", 0),
}


def load_config(source: str | Path | dict[str, Any], opts: Sequence[Any] = ()) -> CfgNode:
    """Merges the defaults, a YAML file or dict, and `KEY, VALUE, ...` overrides. `source` is not modified."""
    if isinstance(source, CfgNode) and "CUSTOM" in source.get("MODEL", {}).get("DETR", {}):  # a complete config
        cfg = source.clone()
        cfg.defrost()
    else:
        cfg = get_cfg()
        add_detr_config(cfg)
        for settings in [flatten_settings(source)] if isinstance(source, dict) else _read_config_chain(Path(source)):
            assign_settings(cfg, settings)
    apply_overrides(cfg, opts)
    return cfg


def _read_config_chain(path: Path, children: tuple[Path, ...] = ()) -> list[dict[str, Any]]:
    """Returns the settings of each file in a chain of `_BASE_` files, the root base first."""
    shipped = CONFIGS / f"{path.name.removesuffix('.yaml')}.yaml"
    if not path.is_file() and path.parent.name in ("", "configs") and shipped.is_file():
        path = shipped
    if not path.is_file():
        names = ", ".join(sorted(file.stem for file in CONFIGS.glob("*.yaml")))
        raise UserError(f"There is no config file '{path}'. Built-in configs: {names}.")
    try:
        contents = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"Cannot read the config '{path}': {error}") from error
    if not isinstance(contents, dict) or path.resolve() in children:
        raise UserError(f"The config '{path}' must be a mapping of keys to values, with no _BASE_ cycle.")
    base = contents.pop("_BASE_", None)
    if not base:
        return [flatten_settings(contents)]
    base_path = path.parent / Path(str(base)).expanduser()
    if not base_path.is_file() and Path(str(base)).parent.name in ("", "configs"):
        base_path = Path(Path(str(base)).name)  # a shipped config's name
    return [*_read_config_chain(base_path, (*children, path.resolve())), flatten_settings(contents)]


def apply_overrides(cfg: CfgNode, opts: Sequence[Any]) -> None:
    if len(opts) % 2:
        raise UserError(f"Overrides must be KEY VALUE pairs, but the item count is odd: {' '.join(map(str, opts))}")
    declared = [f"MODEL.DETR.CUSTOM.{name}" for name in cfg.MODEL.DETR.CUSTOM]
    for key in (key for key in opts[::2] if key.startswith("MODEL.DETR.CUSTOM.")):
        if key not in declared and (similar := difflib.get_close_matches(key, declared, 1, cutoff=0.95)):
            raise UserError(f"There is no config key {key}. Use {similar[0]}, or declare the new key in the YAML file.")
    assign_settings(cfg, dict(zip(opts[::2], opts[1::2], strict=True)))


def assign_settings(cfg: CfgNode, settings: dict[str, Any]) -> None:
    for key, value in settings.items():
        _assign_value(cfg, key, value)
    # An explicit value disables the setting, here or in a base config, that would derive it from the data.
    if "SOLVER.MAX_ITER" in settings:
        cfg.SOLVER.EPOCHS = 0.0
    if "SOLVER.STEPS" in settings:
        cfg.SOLVER.DROP_EPOCHS = ()
    for key, (source_key, disabled_value) in DERIVING_KEYS.items():
        if key in settings and source_key not in settings:
            _assign_value(cfg, source_key, disabled_value)


def flatten_settings(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flattens nested settings to `{"A.B.C": value}`."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= flatten_settings(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def _assign_value(cfg: CfgNode, key: str, value: Any) -> None:
    """Sets `key` to `value`, as `merge_from_list` does. Raises `UserError` for an unknown key or a wrong type.

    Casts 1 to 1.0 for a float key, and keeps a value such as 2024 as a string for a string key.
    """
    *parents, name = key.split(".")
    node = cfg
    for parent in parents:
        node = node.get(parent) if isinstance(node, dict) else None
    if not isinstance(node, CfgNode) or not (name in node or node.is_new_allowed()) or isinstance(node.get(name), dict):
        raise UserError(f"There is no config key {key}. This project's keys are in detr2proj/config.py.")
    current, decoded = node.get(name), cfg._decode_cfg_value(value)
    if key == "MODEL.COMPILE":  # stored as a string, since yacs allows only one type per key
        decoded = str(value).lower()
    elif isinstance(current, str) and isinstance(value, str | Path) and not isinstance(decoded, str):
        decoded = str(value)
    elif isinstance(current, bool) and str(value).lower() in ("true", "false"):
        decoded = str(value).lower() == "true"
    elif (type(current), type(decoded)) in ((float, int), (list, tuple), (tuple, list)):
        decoded = type(current)(decoded)
    if current is not None and decoded is not None and type(decoded) is not type(current):
        raise UserError(
            f"{key} takes a value like {current!r}: expected type {type(current).__name__}, "
            f"got {value!r} of type {type(decoded).__name__}."
        )
    node[name] = decoded
