"""The per-process entry points of training and evaluation runs."""

import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.modeling import build_model
from detectron2.utils import comm
from detectron2.utils.env import seed_all_rng

from ..checkpoint import load_detector
from ..checkpoint.checkpointer import list_checkpoints
from ..core.regions import use_compiler
from ..errors import UserError
from ..modeling.acceleration.compilation import build_compiler
from ..ops.deformable import get_kernel_name
from .evaluation.runner import check_metrics, evaluate_model
from .output_directory import create_output_directory, lock_output_directory, redirect_logging, write_config
from .run_spec import resolve_run
from .trainer import Trainer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunResult:
    metrics: dict[str, Any]  # as `evaluate_model` returns them: `metrics["bbox"]["AP"]`
    output_directory: Path
    checkpoint_path: Path  # the final checkpoint of a training run, or the weights that were evaluated


def run_training(cfg: CfgNode, resume: bool = False, explicit_keys: Collection[str] = ()) -> RunResult:
    """Trains, then evaluates. See `resolve_run` for the arguments."""
    with lock_output_directory(directory := create_output_directory(cfg)):
        if not resume and (list_checkpoints(directory) or (directory / "model_best.pth").exists()):
            raise UserError(
                f"'{directory}' contains an earlier run's checkpoints. "
                "Pass --resume to continue it, or change OUTPUT_DIR."
            )
        with _configure_process(cfg):
            spec = resolve_run(cfg, training=True, resume=resume, explicit_keys=explicit_keys)
            seed_all_rng(spec.cfg.SEED)
            trainer = Trainer(spec)
            if comm.is_main_process():
                for partial_file in directory.glob(".model_*.partial"):  # from a process killed during a save
                    partial_file.unlink()
                write_config(directory, spec.cfg, spec.weights if spec.is_resumed else None)
            del spec  # releases the loaded checkpoint
            return RunResult(trainer.train(), directory, directory / "model_final.pth")


def run_evaluation(cfg: CfgNode, resume: bool = False, explicit_keys: Collection[str] = ()) -> RunResult:
    """Evaluates MODEL.WEIGHTS or, with `resume`, the last checkpoint in OUTPUT_DIR."""
    directory = create_output_directory(cfg)
    with _configure_process(cfg):
        spec = resolve_run(cfg, training=False, resume=resume, explicit_keys=explicit_keys)
        assert spec.weights is not None
        if torch.cuda.is_initialized():
            torch.cuda.reset_peak_memory_stats()  # an earlier run in this process must not count in the report
        check_metrics(model := build_model(spec.cfg))
        load_detector(model, spec.cfg, spec.weights)
        with use_compiler(build_compiler(spec.cfg)):
            return RunResult(evaluate_model(spec, model).results, directory, spec.weights.path)


@contextmanager
def _configure_process(cfg: CfgNode) -> Iterator[None]:
    """Sets up logging and cuDNN for a run, and restores both afterwards."""
    device, previous_benchmark = torch.device(cfg.MODEL.DEVICE), torch.backends.cudnn.benchmark
    with redirect_logging(Path(cfg.OUTPUT_DIR)):
        logger.info(
            f"torch {torch.__version__}, {comm.get_world_size()} process(es) on {device}; "
            f"deformable sampling uses {get_kernel_name(device)}."
        )
        torch.backends.cudnn.benchmark = cfg.CUDNN_BENCHMARK
        try:
            yield
        finally:
            torch.backends.cudnn.benchmark = previous_benchmark
