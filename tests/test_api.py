"""`detr2proj.train` and `detr2proj.evaluate`."""

import logging
import signal
import weakref

import pytest
import torch

import detr2proj
from detr2proj import TrainingInterrupted, UserError, load_config
from detr2proj.engine.step import TrainingStep
from detr2proj.garbage_collection import pause_garbage_collection
from tests.support.models import SMALL_MODEL_OPTS
from tests.support.runs import (
    SMALL_IMAGE_OPTS,
    build_train_arguments,
    read_final_weights,
    start_train_net,
    wait_for_exit,
)


def build_config(*opts):
    """The settings of `build_train_arguments`, with SOLVER.EPOCHS 1 instead of SOLVER.MAX_ITER."""
    random_init_opts = ["MODEL.WEIGHTS", "", "MODEL.RESNETS.NORM", "GN"]
    schedule_opts = ["SOLVER.EPOCHS", 1, "SOLVER.MIN_ITER", 0, "SEED", 1]
    return load_config(
        "ease_dino_tiny", [*SMALL_MODEL_OPTS, *SMALL_IMAGE_OPTS, *random_init_opts, *schedule_opts, *opts]
    )


def read_process_state():
    loggers = map(logging.getLogger, ("detectron2", "fvcore", "detr2proj"))
    signal_handlers = [signal.getsignal(signal_number) for signal_number in (signal.SIGINT, signal.SIGTERM)]
    return [(list(logger.handlers), logger.level, logger.propagate) for logger in loggers], signal_handlers


def test_train_matches_subprocess_and_preserves_config(shapes_dataset, tmp_path):
    cfg, state = build_config(), read_process_state()
    original = cfg.clone()
    for split, step_count in (("train", 4), ("val", 2)):
        data, directory = shapes_dataset / f"{split}.json", tmp_path / split
        result = detr2proj.train(
            cfg, train_data=data, val_data=shapes_dataset / "val.json", opts=["OUTPUT_DIR", directory]
        )
        assert (result.output_directory, result.checkpoint_path) == (directory, directory / "model_final.pth")
        assert cfg == original and not cfg.is_frozen() and read_process_state() == state

        arguments = build_train_arguments(shapes_dataset, directory / "process", "--train-data", data, steps=step_count)
        output = wait_for_exit(process := start_train_net(arguments))
        assert process.returncode == 0, output
        torch.testing.assert_close(
            read_final_weights(directory), read_final_weights(directory / "process"), atol=0, rtol=0
        )


@pytest.mark.parametrize("process_count", [1, 2])
def test_evaluate_returns_final_training_metrics(process_count, shapes_dataset, tmp_path):
    opts = ["MODEL.DEVICE", "cpu", "OUTPUT_DIR", tmp_path]
    training_result = detr2proj.train(build_config(), train_data=shapes_dataset, opts=opts, num_gpus=process_count)
    evaluation_result = detr2proj.evaluate(
        weights=training_result.checkpoint_path, val_data=shapes_dataset / "val.json", opts=opts
    )
    assert (
        evaluation_result.checkpoint_path == training_result.checkpoint_path
        and "AP-star" in evaluation_result.metrics["bbox"]
    )
    assert evaluation_result.metrics["bbox"] == pytest.approx(training_result.metrics["bbox"], nan_ok=True)


@pytest.mark.parametrize("process_count", [1, 2])
def test_invalid_input_raises_user_error(process_count, tmp_path):
    opts, state = ["MODEL.DEVICE", "cpu", "OUTPUT_DIR", tmp_path], read_process_state()
    with pytest.raises(UserError, match="'absent.json' is neither a path"):
        detr2proj.train(build_config(), train_data="absent.json", opts=opts, num_gpus=process_count)
    assert read_process_state() == state


def test_signal_saves_checkpoint_and_raises_training_interrupted(shapes_dataset, tmp_path, monkeypatch, capsys):
    cfg, state, run_step = build_config("OUTPUT_DIR", tmp_path), read_process_state(), TrainingStep.run_step
    with monkeypatch.context() as patch, pytest.raises(TrainingInterrupted, match="SIGINT"):
        patch.setattr(TrainingStep, "run_step", lambda step: (signal.raise_signal(signal.SIGINT), run_step(step)))
        detr2proj.train(cfg, train_data=shapes_dataset)
    assert (tmp_path / "last_checkpoint").read_text() == "model_0000000.pth" and read_process_state() == state
    assert "Traceback" not in capsys.readouterr().out + (tmp_path / "log.txt").read_text()
    assert torch.load(detr2proj.train(cfg, train_data=shapes_dataset, resume=True).checkpoint_path)["iteration"] == 3


def test_train_releases_model_without_garbage_collection(shapes_dataset, tmp_path, monkeypatch):
    references, run_step = [], TrainingStep.run_step
    monkeypatch.setattr(TrainingStep, "run_step", lambda step: (references.append(weakref.ref(step)), run_step(step)))
    with pause_garbage_collection():
        detr2proj.train(build_config("OUTPUT_DIR", tmp_path), train_data=shapes_dataset)
        assert references[0]() is None
