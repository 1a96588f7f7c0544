"""Resolves a comparison name to the configs of its runs."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import yaml
from detectron2.config import CfgNode

from detr2proj.config_loader import load_config
from detr2proj.data.catalog import DataSource
from detr2proj.data.synthetic import HARD_SCENES, write_shapes
from detr2proj.errors import UserError

_HOLD_OUT_FRACTION = 0.2


class DataSplits(NamedTuple):
    train: str
    val: str
    generated: bool = False

    @property
    def name(self) -> str:
        return Path(self.train).parent.name or Path(self.train).stem


def generate_data(directory: Path) -> DataSplits:
    train, val = directory / "train.json", directory / "val.json"
    if not val.exists():
        write_shapes(train, count=750, seed=0, size=(160, 160), scenes=HARD_SCENES)
        write_shapes(val, count=200, seed=1, size=(160, 160), scenes=HARD_SCENES)
    return DataSplits(str(train), str(val), generated=True)


def read_comparison(
    plan_path: Path,
    name: str,
    data: DataSplits,
    seed_count: int | None,
    output_directory: Path,
    opts: Sequence[str] = (),
) -> dict[str, list[CfgNode]]:
    """Returns the run configs of each row. OUTPUT_DIR is a hash of the config, so comparisons share identical runs."""
    contents = yaml.safe_load(plan_path.read_bytes())
    if name not in contents["comparisons"]:
        raise UserError(f"'{plan_path}' has no comparison '{name}', only {', '.join(contents['comparisons'])}.")
    comparison = contents["comparisons"][name]
    is_tuning = comparison.get("chooses_settings", False)
    if is_tuning and "val" in DataSource(data.train).splits:
        raise UserError(f"'{name}' chooses settings on held-out training images. Give --train-data that split alone.")
    dataset_settings = {"DATASETS.TRAIN": [data.train], "DATASETS.TEST": [data.train if is_tuning else data.val]}

    def build_config(row: dict, seed: int) -> CfgNode:
        settings = contents.get("on_generated_data", {}) if data.generated else {}
        settings = settings | comparison.get("all", {}) | row | dataset_settings | {"SEED": seed, "OUTPUT_DIR": ""}
        cfg = load_config(settings.pop("config"), [*(item for pair in settings.items() for item in pair), *opts])
        cfg.DATASETS.HOLD_OUT = _HOLD_OUT_FRACTION if is_tuning else 0.0
        cfg.OUTPUT_DIR = str(output_directory / "runs" / hashlib.sha256(cfg.dump().encode()).hexdigest()[:12])
        return cfg

    seed_values = range(1, 1 + (seed_count or comparison.get("seeds", 3)))
    return {str(label): [build_config(row, seed) for seed in seed_values] for label, row in comparison["rows"].items()}
