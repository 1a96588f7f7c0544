"""Runs one trial and collects its metrics."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from detr2proj import UserError, train
from detr2proj.checkpoint.files import open_atomic_writer
from detr2proj.engine.launch import Cluster, launch_processes
from detr2proj.engine.run_summary import read_run_summary

from .duplicates import compute_ap_with_nms
from .faster_rcnn import train_faster_rcnn
from .rivalry import measure_query_competition

Result = dict[str, Any]


def run_trial(cfg: CfgNode, num_gpus: int = 1) -> Result | None:
    """Reads a finished run's result, or starts or resumes the run. Returns None if it fails, such as by diverging."""
    directory, is_detr = Path(cfg.OUTPUT_DIR), cfg.MODEL.META_ARCHITECTURE == "DetrDetector"
    if not (result_path := directory / "result.json").exists():
        directory.mkdir(parents=True, exist_ok=True)
        with (directory / "stdout.txt").open("a") as log, redirect_stdout(log):
            try:
                if is_detr:
                    train(cfg, resume=True, num_gpus=num_gpus)
                else:
                    launch_processes(train_faster_rcnn, cfg, Cluster(num_gpus), None)
            except (UserError, FloatingPointError) as error:
                print(f"The run in {directory} failed. {error}", file=sys.stderr)
                return None
            result = read_result(directory) | {"AP with NMS": compute_ap_with_nms(cfg)}
            result |= measure_query_competition(directory) if is_detr else {}
        with open_atomic_writer(result_path) as file:
            file.write(json.dumps(result).encode())
    return json.loads(result_path.read_bytes())


def read_result(directory: Path) -> Result:
    run = read_run_summary(directory)
    return dict(steps=run.step_count, minutes=run.minutes, AP=run.final_ap, AP50=run.final_ap50, curve=run.ap_curve)
