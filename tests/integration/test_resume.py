"""Checkpoint retention, resuming, interruption and non-finite steps."""

import json
import os
import resource
import shutil
import signal

import pytest
import torch

from detr2proj import Predictor
from detr2proj.cli import train
from detr2proj.engine.evaluation.runner import Evaluation
from detr2proj.engine.step import TrainingStep
from detr2proj.modeling import DetrDetector
from tests.support.runs import build_train_arguments, read_final_weights

OPTS = ["SOLVER.CHECKPOINT_PERIOD", 2, "SOLVER.STEPS", "(3,)", "SOLVER.EMA.ENABLED", True, "MODEL.DETR.DROPOUT", 0.1]


@pytest.fixture(scope="module")
def uninterrupted_run(shapes_dataset, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("uninterrupted")
    train(build_train_arguments(shapes_dataset, output_directory, *OPTS, "SOLVER.CHECKPOINTS_KEPT", 2, steps=7))
    return output_directory


@pytest.fixture
def interrupted_run(uninterrupted_run, tmp_path):
    """A copy of `uninterrupted_run` that simulates a kill after the checkpoint of iteration 5."""
    shutil.copytree(uninterrupted_run, tmp_path / "run", ignore=shutil.ignore_patterns("model_final.pth", "log.txt"))
    (tmp_path / "run/last_checkpoint").write_text("model_0000005.pth")
    yield tmp_path / "run"
    shutil.rmtree(tmp_path / "run")


def resume_training(shapes_dataset, output_directory, *extra_arguments):
    train(
        build_train_arguments(
            shapes_dataset, output_directory, "--resume", *OPTS, "SEED", -1, *extra_arguments, steps=7
        )
    )


def assert_same_final_weights(output_directory, uninterrupted_run):
    torch.testing.assert_close(
        read_final_weights(output_directory), read_final_weights(uninterrupted_run), atol=0, rtol=0
    )


def test_train_retains_recent_best_and_final_checkpoints(uninterrupted_run):
    names = sorted(path.stem for path in uninterrupted_run.glob("*.pth"))
    assert names == ["model_0000003", "model_0000005", "model_best", "model_final"]


def test_resume_matches_uninterrupted_run_with_different_worker_count(
    shapes_dataset, interrupted_run, uninterrupted_run
):
    resume_training(shapes_dataset, interrupted_run, "DATALOADER.NUM_WORKERS", 2)
    assert "Starting training from iteration 6" in (interrupted_run / "log.txt").read_text()
    assert_same_final_weights(interrupted_run, uninterrupted_run)


def test_resume_skips_truncated_checkpoint(shapes_dataset, interrupted_run, uninterrupted_run):
    os.truncate(interrupted_run / "model_0000005.pth", 100_000)
    resume_training(shapes_dataset, interrupted_run)
    assert "model_0000005.pth': the file is truncated" in (interrupted_run / "log.txt").read_text()
    assert_same_final_weights(interrupted_run, uninterrupted_run)


def test_sigint_saves_checkpoint_between_steps(shapes_dataset, tmp_path, uninterrupted_run, monkeypatch):
    run_step = TrainingStep.run_step
    with monkeypatch.context() as patch:
        patch.setattr(
            TrainingStep,
            "run_step",
            lambda step: (step.iter == 2 and signal.raise_signal(signal.SIGINT), run_step(step)),
        )
        with pytest.raises(SystemExit, match="130"):
            resume_training(shapes_dataset, tmp_path, "SEED", 1)  # without a checkpoint, starts at iteration 0
    assert (tmp_path / "last_checkpoint").read_text() == "model_0000002.pth"
    resume_training(shapes_dataset, tmp_path)
    assert_same_final_weights(tmp_path, uninterrupted_run)


@pytest.mark.parametrize(
    ("extra_arguments", "message"),
    [
        (["SOLVER.BASE_LR", 0.5], "SOLVER.BASE_LR is 0.5, but the checkpoint was trained with"),
        (["SOLVER.IMS_PER_BATCH", 4], "SOLVER.IMS_PER_BATCH is 4"),
        (["MODEL.DETR.DECODER.PLUGIN", "none"], "PLUGIN is 'none'"),
        (["SOLVER.MAX_ITER", 3], "has completed 6 steps"),
        (["--train-data", "VAL"], "DATASETS.TRAIN .* differ from the checkpoint's"),
    ],
)
def test_resume_rejects_changed_config_or_dataset(extra_arguments, message, shapes_dataset, interrupted_run):
    with pytest.raises(SystemExit, match=message):
        resume_training(
            shapes_dataset,
            interrupted_run,
            *(shapes_dataset / "val.json" if item == "VAL" else item for item in extra_arguments),
        )


def test_failed_save_preserves_existing_checkpoints(shapes_dataset, interrupted_run):
    initial_paths, limits = set(interrupted_run.glob("*.pth")), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**7, limits[1]))  # writes fail as on a full disk
    try:
        with pytest.raises(SystemExit, match="Cannot write.*model_final.pth.*too large"):
            resume_training(shapes_dataset, interrupted_run)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert set(interrupted_run.glob("*.p*")) == initial_paths
    assert (interrupted_run / "last_checkpoint").read_text() == "model_0000005.pth"


def test_unreadable_image_error_names_file(shapes_dataset, tmp_path):
    data = shutil.copytree(shapes_dataset, tmp_path / "data")
    os.truncate(data / "images/train_0003.jpg", 900)
    with pytest.raises(SystemExit, match=r"^Error: Cannot read the image .*train_0003.jpg"):
        train(build_train_arguments(data, tmp_path, "DATALOADER.NUM_WORKERS", 1, steps=9))


def test_resume_preserves_best_checkpoint_with_higher_score(shapes_dataset, tmp_path, monkeypatch):
    scores = iter([10, 30, 20, 25])
    monkeypatch.setattr("detr2proj.engine.trainer.evaluate_model", lambda *_: Evaluation({}, next(scores)))
    train(build_train_arguments(shapes_dataset, tmp_path, "TEST.EVAL_PERIOD", 2, steps=5))
    train(build_train_arguments(shapes_dataset, tmp_path, "--resume", "TEST.EVAL_PERIOD", 2, steps=6))
    best = torch.load(tmp_path / "model_best.pth")
    assert (best["score"], best["iteration"], next(scores, None)) == (30, 3, None)


def test_train_saves_and_evaluates_ema_weights(shapes_dataset, tmp_path):
    train(build_train_arguments(shapes_dataset, tmp_path, "SOLVER.EMA.ENABLED", True, "SOLVER.CHECKPOINT_PERIOD", 1))
    first, last = (torch.load(tmp_path / name) for name in ("model_0000000.pth", "model_final.pth"))
    key, decay = "transformer.decoder.heads.classes.0.weight", 2 / 11
    raw_weight = last["trainer"]["hooks"]["MovingAverage"][key]
    assert not torch.equal(raw_weight, last["model"][key])
    torch.testing.assert_close(
        last["model"][key], decay * first["model"][key] + (1 - decay) * raw_weight, atol=1e-7, rtol=0
    )
    evaluated_score = json.loads((tmp_path / "inference/coco_instances_results.json").read_text())[0]["score"]
    assert (
        Predictor(tmp_path / "model_final.pth")(shapes_dataset / "images/val_0001.jpg", 0).scores[0] == evaluated_score
    )


@pytest.mark.parametrize("in_gradient", [False, True])
def test_step_skips_single_non_finite_update(in_gradient, shapes_dataset, tmp_path, monkeypatch):
    forward, call_counter = DetrDetector.forward, iter(range(99))

    def inject_non_finite_value(model, *arguments):
        result = forward(model, *arguments)
        if next(call_counter) == 1:  # sqrt(0) is finite, but its gradient is not
            result["loss_ce"] = (0 * result["loss_ce"]).sqrt() if in_gradient else result["loss_ce"] * torch.nan
        return result

    monkeypatch.setattr(DetrDetector, "forward", inject_non_finite_value)
    train(build_train_arguments(shapes_dataset, tmp_path, "SOLVER.CHECKPOINT_PERIOD", 1, steps=3))
    weights_before, weights_after = (torch.load(tmp_path / f"model_000000{step}.pth")["model"] for step in (0, 1))
    torch.testing.assert_close(weights_before, weights_after, atol=0, rtol=0)
    assert all(tensor.isfinite().all() for tensor in read_final_weights(tmp_path).values())
    assert "At iteration 1 the loss" in (tmp_path / "log.txt").read_text()


@pytest.mark.parametrize("config", ["ease_dino_tiny", "detr_r50"])
def test_divergence_error_suggests_lower_learning_rate(config, shapes_dataset, tmp_path):
    opts = ["SOLVER.BASE_LR", 10, "MODEL.WEIGHTS", "hf://timm/resnet18.tv_in1k", "MODEL.RESNETS.NORM", "FrozenBN"]
    with pytest.raises(SystemExit, match=r"At iteration \d+ .*train_000\d.jpg.*Lower SOLVER.BASE_LR"):
        train(build_train_arguments(shapes_dataset, tmp_path, *opts, config=config, steps=40))
    assert not (tmp_path / "model_final.pth").exists()


def test_resume_backs_up_best_checkpoint_when_validation_data_changes(shapes_dataset, interrupted_run):
    best = (interrupted_run / "model_best.pth").read_bytes()
    resume_training(shapes_dataset, interrupted_run, "--val-data", shapes_dataset / "train.json")
    assert [path.read_bytes() for path in interrupted_run.glob("model_best_until_*")] == [best]
