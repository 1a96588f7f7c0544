"""Checks of long runs that are too slow for the test suite. Each asserts its result and prints its measurements."""

import argparse
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import torch
from speed import DETR2PROJ_SIDE, Side, time_sides

from detr2proj.data.synthetic import write_shapes

ROOT = Path(__file__).parent.parent
SMALL_IMAGE_OPTS = "INPUT.MIN_SIZE_TRAIN (96,128) INPUT.MIN_SIZE_TEST 128 INPUT.CROP.MIN_SIZES (128,)"


def start_training(config: str, output_directory: Path, options: str) -> subprocess.Popen:
    data = write_shapes(output_directory.parent / "data.json", count=12, seed=0)
    command = [sys.executable, ROOT / "train_net.py", "--config-file", ROOT / "configs" / f"{config}.yaml"]
    command += [
        "--train-data",
        data,
        "--val-data",
        data,
        "OUTPUT_DIR",
        output_directory,
        "MODEL.DEVICE",
        "cpu",
        "SEED",
        "1",
    ]
    return subprocess.Popen(
        [*map(str, command), *options.split()], stdout=subprocess.PIPE, text=True, start_new_session=True
    )


def wait_for_success(process: subprocess.Popen) -> None:
    assert "copypaste" in process.communicate()[0] and process.returncode == 0


def check_eight_processes(directory: Path) -> None:
    """Needs about 16 GB of memory."""
    wait_for_success(
        start_training("ease_dino_r50", directory / "run", f"--num-gpus 8 {SMALL_IMAGE_OPTS} SOLVER.MAX_ITER 2")
    )
    assert (directory / "run/model_final.pth").exists()
    print("ease_dino_r50 trained, saved and evaluated in 8 processes.")


def check_resume_after_sigkill(directory: Path) -> None:
    options = f"--resume {SMALL_IMAGE_OPTS} SOLVER.MAX_ITER 150 SOLVER.CHECKPOINT_PERIOD 3 DATALOADER.NUM_WORKERS 2"
    options += " SOLVER.EMA.ENABLED True MODEL.DETR.DROPOUT 0.1 TEST.EVAL_PERIOD 30"
    wait_for_success(start_training("ease_dino_tiny", directory / "uninterrupted", options))
    last_checkpoint_path, kills_during_save, rng = directory / "interrupted/last_checkpoint", 0, random.Random(0)
    for _ in range(20):
        saved_iteration = int(last_checkpoint_path.read_text()[6:13]) if last_checkpoint_path.exists() else -1
        process = start_training("ease_dino_tiny", directory / "interrupted", options)
        assert process.stdout
        start_match = next(
            match for line in process.stdout if (match := re.search(r"training from iteration (\d+)", line))
        )
        assert int(start_match[1]) == saved_iteration + 1 or saved_iteration < 0
        assert any("Saving a checkpoint" in line for line in process.stdout)  # the first steps are slow
        time.sleep(rng.uniform(0, 0.7))
        os.killpg(process.pid, signal.SIGKILL)
        assert process.wait() == -signal.SIGKILL
        kills_during_save += any(last_checkpoint_path.parent.glob(f".*.{process.pid}.partial"))
    wait_for_success(start_training("ease_dino_tiny", directory / "interrupted", options))
    expected_weights, actual_weights = (
        torch.load(directory / name / "model_final.pth")["model"] for name in ("uninterrupted", "interrupted")
    )
    torch.testing.assert_close(actual_weights, expected_weights, atol=0, rtol=0)
    print(
        f"20 kills up to iteration {saved_iteration}, {kills_during_save} of them during a save: "
        "bitwise identical weights."
    )


def check_memory_growth(directory: Path) -> None:
    sizes = "INPUT.MIN_SIZE_TRAIN (160,288) INPUT.MIN_SIZE_TRAIN_SAMPLING range"
    process = start_training("ease_dino_tiny", directory / "run", f"{sizes} SOLVER.MAX_ITER 500 TEST.EVAL_PERIOD 50")
    assert process.stdout
    rss_megabytes = [
        psutil.Process(process.pid).memory_info().rss / 1e6 for line in process.stdout if "Start inference" in line
    ]
    assert process.wait() == 0 and len(rss_megabytes) == 10
    slope = 2 * np.polyfit(range(7), rss_megabytes[3:], 1)[0]
    print(
        f"Resident MB every 50 steps: {[round(x) for x in rss_megabytes]}; from step 200, {slope:+.1f} per 100 steps."
    )
    assert rss_megabytes[-1] < 1.1 * rss_megabytes[3]


def check_recomputation_memory(directory: Path) -> None:
    sides = [
        Side(DETR2PROJ_SIDE, f"dino_r50 MODEL.RECOMPUTE_ACTIVATIONS {enabled}", "float32") for enabled in (False, True)
    ]
    baseline, recomputed = next(time_sides(sides, "train", ["2x800x1066"], argparse.Namespace(device="cpu", rounds=1)))
    print(f"A dino_r50 step on two 800x1066 images: {baseline}; recomputing: {recomputed}.")
    assert recomputed.gigabytes <= 0.6 * baseline.gigabytes


if __name__ == "__main__":
    checks = {
        "eight_processes": check_eight_processes,
        "kills": check_resume_after_sigkill,
        "memory": check_memory_growth,
        "recompute": check_recomputation_memory,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", default=list(checks), help=f"any of {', '.join(checks)}; by default all")
    for name in parser.parse_args().checks:
        with tempfile.TemporaryDirectory() as temporary_directory:
            checks[name](Path(temporary_directory))
