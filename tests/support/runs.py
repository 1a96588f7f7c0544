"""Runs the commands on small models."""

import os
import signal
import subprocess
import sys

import torch

from detr2proj.cli import main
from tests.support.models import ROOT, SMALL_MODEL_OPTS, get_config_path

SMALL_IMAGE_OPTS = """
    INPUT.MIN_SIZE_TRAIN (64,80)  INPUT.MIN_SIZE_TEST 64  INPUT.CROP.MIN_SIZES (80,)
    DATALOADER.NUM_WORKERS 0  SOLVER.IMS_PER_BATCH 2
""".split()  # noqa: SIM905


def build_train_arguments(data_directory, output_directory, *extra_arguments, config="ease_dino_tiny", steps=2):
    """Returns train_net.py arguments that train a small, randomly initialised model for `steps` steps."""
    flags = [
        "--config-file",
        get_config_path(config),
        "--train-data",
        data_directory / "train.json",
        "--val-data",
        data_directory / "val.json",
    ]
    opts = [
        *SMALL_MODEL_OPTS,
        *SMALL_IMAGE_OPTS,
        "MODEL.WEIGHTS",
        "",
        "MODEL.RESNETS.NORM",
        "GN",
        "SOLVER.MAX_ITER",
        steps,
        "SEED",
        1,
    ]
    return [str(item) for item in (*flags, *opts, "OUTPUT_DIR", output_directory, *extra_arguments)]


def read_final_weights(output_directory):
    return torch.load(output_directory / "model_final.pth", weights_only=True)["model"]


def start_train_net(arguments, launcher=()):
    """Starts train_net.py as a subprocess in a new process group."""
    command = [sys.executable, *launcher, ROOT / "train_net.py", *arguments]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True
    )


def wait_for_output(process, text):
    assert any(text in line for line in process.stdout), f"the process exited without printing {text!r}"


def wait_for_exit(process):
    """Returns the remaining output of `process`. Kills its process group after a 60 s timeout."""
    try:
        return process.communicate(timeout=60)[0]
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)


def run_predict_command(checkpoint_path, output_directory, *arguments):
    main(
        [
            str(item)
            for item in (
                "predict",
                *arguments,
                "--weights",
                checkpoint_path,
                "--output",
                output_directory,
                "--threshold",
                0,
            )
        ]
    )
