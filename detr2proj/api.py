"""Training and evaluation from Python. These functions raise `UserError` or `TrainingInterrupted`, and never exit."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from .checkpoint import read_detector
from .checkpoint.settings import load_checkpoint_config
from .config_loader import load_config
from .engine.launch import Cluster, launch_processes
from .engine.resume import read_last_checkpoint
from .engine.run import RunResult, run_evaluation, run_training

__all__ = ["RunResult", "evaluate", "train"]

_DEFAULT_HOLD_OUT = 0.2


def train(
    config: str | Path | CfgNode,
    *,
    train_data: str | Path | None = None,
    val_data: str | Path | None = None,
    opts: Sequence[Any] = (),
    resume: bool = False,
    num_gpus: int = 1,
    cluster: Cluster | None = None,
    set_up_process: Callable[[], None] | None = None,
) -> RunResult:
    """Trains a model and evaluates it.

    config: a YAML file, a shipped config's name, or a CfgNode, which is not modified.
    train_data, val_data: the same values as --train-data and --val-data.
    opts: `KEY, VALUE, ...` overrides.
    cluster: the process layout for multi-machine training; overrides `num_gpus`.
    set_up_process: a picklable function that each spawned process calls first, for example to register parts.
    """
    cfg, cluster = load_config(config, opts), cluster or Cluster(num_gpus)
    _apply_arguments(cfg, train_data, val_data, opts, cluster)
    action = partial(run_training, resume=resume, explicit_keys=opts[::2])
    return launch_processes(action, cfg, cluster, set_up_process)


def evaluate(
    config: str | Path | CfgNode | None = None,
    *,
    weights: str | Path | None = None,
    val_data: str | Path | None = None,
    opts: Sequence[Any] = (),
    num_gpus: int = 1,
    train_data: str | Path | None = None,
    resume: bool = False,
    cluster: Cluster | None = None,
    set_up_process: Callable[[], None] | None = None,
) -> RunResult:
    """Evaluates `weights`: by default MODEL.WEIGHTS or, with `resume`, the last checkpoint in OUTPUT_DIR.

    `config` may be None for a checkpoint that stores its config. The other arguments are as for `train`.
    """
    opts = [*opts, *(() if weights is None else ("MODEL.WEIGHTS", str(weights)))]
    cfg, cluster = load_config({} if config is None else config, opts), cluster or Cluster(num_gpus)
    if config is None:
        checkpoint = read_last_checkpoint(Path(cfg.OUTPUT_DIR)) if resume else None
        cfg = load_checkpoint_config(checkpoint or read_detector(cfg.MODEL.WEIGHTS), None, opts)
    _apply_arguments(cfg, train_data, val_data, opts, cluster)
    action = partial(run_evaluation, resume=resume, explicit_keys=opts[::2])
    return launch_processes(action, cfg, cluster, set_up_process)


def _apply_arguments(
    cfg: CfgNode, train_data: str | Path | None, val_data: str | Path | None, opts: Sequence[Any], cluster: Cluster
) -> None:
    if train_data:
        cfg.DATASETS.TRAIN = (str(train_data),)
    if val_data:
        cfg.DATASETS.TEST = (str(val_data),)
    elif train_data and "DATASETS.TEST" not in opts[::2]:
        cfg.DATASETS.TEST, cfg.DATASETS.HOLD_OUT = cfg.DATASETS.TRAIN, cfg.DATASETS.HOLD_OUT or _DEFAULT_HOLD_OUT
    if cluster.per_machine > 1 and cfg.MODEL.DEVICE == "cpu" and "MODEL.DEVICE" not in opts[::2]:
        cfg.MODEL.DEVICE = "cuda"  # several CPU processes need an explicit MODEL.DEVICE override
