import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import yaml

from benchmarks.experiments.plan import DataSplits, read_comparison
from benchmarks.experiments.rivalry import compute_leads
from benchmarks.experiments.summary import format_table
from benchmarks.experiments.trial import read_result
from detr2proj.errors import UserError
from tests.support.models import ROOT, SMALL_MODEL_OPTS
from tests.support.runs import SMALL_IMAGE_OPTS

PLAN_PATH = ROOT / "benchmarks/experiments/comparisons.yaml"
COMPARISONS = yaml.safe_load(PLAN_PATH.read_text())["comparisons"]


@pytest.mark.parametrize("name", COMPARISONS)
def test_comparison_has_distinct_runs_and_tunes_on_hold_out(name, shapes_dataset, tmp_path):
    data = DataSplits(str(shapes_dataset / "train.json"), str(shapes_dataset / "val.json"))
    runs = [cfg for row in read_comparison(PLAN_PATH, name, data, 2, tmp_path).values() for cfg in row]
    assert len({cfg.OUTPUT_DIR for cfg in runs}) == 2 * len(COMPARISONS[name]["rows"])
    expected = ((data.train,), 0.2) if name.startswith("choose_") else ((data.val,), 0)
    assert {(cfg.DATASETS.TEST, cfg.DATASETS.HOLD_OUT) for cfg in runs} == {expected}


def test_tuning_rejects_dataset_root_with_validation_split(shapes_dataset, tmp_path):
    with pytest.raises(UserError, match="that split alone"):
        read_comparison(PLAN_PATH, "choose_gates", DataSplits(str(shapes_dataset), str(shapes_dataset)), None, tmp_path)


def test_compute_leads_returns_top_two_score_margin_per_object():
    objects = torch.tensor([[0.0, 0, 10, 10], [20, 0, 30, 10], [40, 0, 50, 10]])
    corners = torch.tensor([[0.0, 0, 10, 9], [0, 0, 10, 10], [0, 0, 10, 4], [20, 0, 30, 10]])
    assert compute_leads(torch.tensor([0.9, 0.3, 0.8, 0.5]), corners, objects).tolist() == pytest.approx([0.6, 0.5])


def test_format_table_aggregates_run_metrics(tmp_path):
    def write_and_read_result(final_ap):
        records = [
            {"iteration": 59, "time": 0.5, "bbox/AP": 1.0, "bbox/AP50": 2.0},
            {"iteration": 119, "time": 1.5},
            {"iteration": 120, "bbox/AP": final_ap, "bbox/AP50": 50.0},
        ]
        (tmp_path / "metrics.json").write_text("\n".join(map(json.dumps, records)))
        return read_result(tmp_path) | {"AP with NMS": final_ap + 1}

    assert write_and_read_result(10.0)["curve"] == [(60, 1.0), (120, 10.0)]
    lines = format_table(
        {"ours": [write_and_read_result(10.0), write_and_read_result(12.0), write_and_read_result(14.0)]}
    ).splitlines()
    assert lines[0] == "|  | AP | AP with NMS | AP50 | Seeds | Steps | Minutes |"
    assert lines[2] == "| ours | 12.0 ± 2.0 | 13.0 ± 2.0 | 50.0 ± 0.0 | 3 | 120 | 2.0 |"


def test_runner_trains_reports_and_reuses_cached_results(shapes_dataset, tmp_path):
    opts = [*SMALL_MODEL_OPTS, *SMALL_IMAGE_OPTS, "SOLVER.MAX_ITER", 6]
    rows = {"ease": {"config": "ease_dino_tiny"}, "rcnn": COMPARISONS["faster_rcnn"]["rows"]["Faster R-CNN"].copy()}
    rows["rcnn"].pop("SOLVER.MAX_ITER")
    plan = {"comparisons": {"custom": {"all": dict(zip(opts[::2], opts[1::2], strict=True)), "seeds": 1, "rows": rows}}}
    (tmp_path / "plan.yaml").write_text(yaml.safe_dump(plan))
    command = [sys.executable, "-m", "benchmarks.experiments", "custom", "--plan", tmp_path / "plan.yaml"]
    command += [
        "--train-data",
        shapes_dataset / "train.json",
        "--val-data",
        shapes_dataset / "val.json",
        "--output",
        tmp_path,
    ]

    first_output = subprocess.check_output(command, cwd=ROOT, text=True)
    assert "| ease | " in first_output and "| rcnn | " in first_output and list(tmp_path.glob("custom_*.png"))
    results = [json.loads(path.read_text()) for path in tmp_path.glob("runs/*/result.json")]
    assert [np.shape(result["gates"]["self"]) for result in results if "gates" in result] == [(2, 2, 21)]
    modification_times = {path: path.stat().st_mtime_ns for path in tmp_path.glob("runs/*/*")}
    assert subprocess.check_output(command, cwd=ROOT, text=True) == first_output
    assert {path: path.stat().st_mtime_ns for path in tmp_path.glob("runs/*/*")} == modification_times


def test_overrides_apply_to_all_runs_and_change_output_directories(shapes_dataset, tmp_path):
    data = DataSplits(str(shapes_dataset), str(shapes_dataset))
    default_configs, overridden_configs = (
        [cfg for (cfg,) in read_comparison(PLAN_PATH, "family", data, 1, tmp_path, opts).values()]
        for opts in ([], ["SOLVER.MAX_ITER", "7"])
    )
    assert {cfg.SOLVER.MAX_ITER for cfg in overridden_configs} == {7}
    assert len({cfg.OUTPUT_DIR for cfg in default_configs + overridden_configs}) == 10
