"""Reads the results of a finished run from its output directory."""

import json
import math
import statistics
from dataclasses import dataclass
from pathlib import Path

from ..errors import UserError

Curve = list[tuple[int, float]]  # (completed steps, value)


@dataclass(frozen=True)
class RunSummary:
    step_count: int
    minutes: float  # training steps only, measured by Detectron2's timer
    loss_curve: Curve
    ap_curve: Curve  # mask AP if available, else box AP, on the first validation set; empty without evaluation
    final_ap50: float
    curves: dict[str, Curve]  # every validation score, by its key in metrics.json

    @property
    def final_ap(self) -> float:
        return self.ap_curve[-1][1] if self.ap_curve else math.nan


def read_run_summary(directory: Path) -> RunSummary:
    """Reads metrics.json in `directory`. If a resumed run logged an iteration twice, the later record is used."""
    try:
        records = [json.loads(line) for line in (directory / "metrics.json").read_bytes().splitlines()]
        step_count = records[-1]["iteration"] + ("total_loss" in records[-1])  # the final evaluation follows the steps
    except (OSError, ValueError, LookupError) as error:
        raise UserError(f"Cannot read the metrics.json of a training run in '{directory}': {error}") from error

    def read_curve(suffix: str, exact: bool = False) -> Curve:
        keys = [suffix] if exact else [key for record in records for key in record if key.endswith(suffix)]
        key = next((key for key in keys if key.endswith(f"segm{suffix}")), keys[0] if keys else None)
        return sorted({min(row["iteration"] + 1, step_count): row[key] for row in records if key in row}.items())

    step_times = [record["time"] for record in records if "time" in record]  # the timer skips the first steps
    minutes = step_count * statistics.mean(step_times or [math.nan]) / 60
    ap50_curve = read_curve("/AP50") or [(0, math.nan)]
    score_keys = {key for record in records for key in record if key.endswith(("/AP", "/PQ", "/mAP"))}
    curves = {key: read_curve(key, exact=True) for key in score_keys}
    return RunSummary(
        step_count,
        minutes,
        read_curve("total_loss"),
        read_curve("/AP") or read_curve("/mAP"),
        ap50_curve[-1][1],
        curves,
    )
