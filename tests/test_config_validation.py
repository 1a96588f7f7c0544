import numpy as np
import pytest
import torch
from detectron2.engine import DefaultPredictor

from detr2proj import UserError, load_config
from detr2proj.cli import train
from detr2proj.config_validation import check_device, validate_config
from tests.support.models import CONFIG_NAMES
from tests.support.runs import build_train_arguments


@pytest.mark.parametrize("name", CONFIG_NAMES)
def test_shipped_config_is_valid(name):
    assert validate_config(load_config(name)) is None


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("MODEL.RESNETS.DEPTH", 51),
        ("MODEL.RESNETS.NORM", "batchnorm"),
        ("MODEL.RESNETS.RES2_OUT_CHANNELS", 256),
        ("MODEL.RESNETS.DEFORM_ON_PER_STAGE", "[False,True,True,True]"),
        ("MODEL.BACKBONE.NAME", "resnet50"),
        ("MODEL.DETR.DROPOUT", 10),
        ("MODEL.DEVICE", "xpu"),
        ("MODEL.PIXEL_STD", "[1,1]"),
        ("MODEL.TIMM.NAME", "resnet18"),
        ("MODEL.MASK_ON", True),
        ("INPUT.CROP.TYPE", "random"),
        ("INPUT.CROP.SIZE", "[384,600]"),
        ("INPUT.FORMAT", "bgr"),
        ("INPUT.MIN_SIZE_TRAIN", "()"),
        ("SOLVER.LR_SCHEDULER_NAME", "cosine"),
        ("SOLVER.BASE_LR", " -0.001"),
        ("SOLVER.BIAS_LR_FACTOR", 2.0),
        ("SOLVER.REFERENCE_WORLD_SIZE", 8),
        ("DATALOADER.NUM_WORKERS", " -1"),
        ("SEED", 2**40),
        ("TEST.AUG.ENABLED", True),
        ("TEST.DETECTIONS_PER_IMAGE", 0),
        ("VIS_PERIOD", 1),
    ],
)
def test_invalid_setting_error_names_key(key, value, shapes_dataset, tmp_path):
    with pytest.raises(SystemExit, match=f"^Error: .*{key}"):
        train(build_train_arguments(shapes_dataset, tmp_path, key, value))
    assert not list(tmp_path.glob("*.pth"))


def test_load_config_supports_base_and_custom_keys(tmp_path):
    (path := tmp_path / "mine.yaml").write_text("_BASE_: dino_tiny\nMODEL: {DETR: {CUSTOM: {SHARPNESS: 2.0}}}")
    cfg = load_config(path, ["MODEL.DETR.CUSTOM.RADIUS", 3])
    assert (cfg.MODEL.RESNETS.DEPTH, cfg.MODEL.DETR.CUSTOM.RADIUS) == (18, 3)
    with pytest.raises(UserError, match="Use MODEL.DETR.CUSTOM.SHARPNESS"):
        load_config(path, ["MODEL.DETR.CUSTOM.SHARPNES", 1.0])


def test_default_predictor_applies_score_threshold(trained_run):
    cfg = load_config(
        trained_run / "config.yaml", ["MODEL.WEIGHTS", trained_run / "model_final.pth", "MODEL.DEVICE", "cpu"]
    )
    pixels = np.random.default_rng(0).integers(256, size=(90, 120, 3), dtype=np.uint8)
    scores = DefaultPredictor(cfg)(pixels)["instances"].scores
    cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST = scores[5].item()
    assert len(scores) == 48 and torch.equal(DefaultPredictor(cfg)(pixels)["instances"].scores, scores[:5])


def test_check_device_rejects_invalid_index(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    for device, process_count, message in [("cuda:0", 2, "all 2 processes on one GPU"), ("cuda:2", 1, "has 2")]:
        with pytest.raises(UserError, match=message):
            check_device(load_config("dino_tiny", ["MODEL.DEVICE", device]), process_count)


def test_train_rejects_multiple_srun_tasks(shapes_dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "8")
    with pytest.raises(SystemExit, match="srun started 8 tasks"):
        train(build_train_arguments(shapes_dataset, tmp_path))


def test_train_logs_insufficient_token_count(shapes_dataset, tmp_path):
    opts = ["INPUT.MIN_SIZE_TEST", 6, "MODEL.DETR.IN_FEATURES", "['res5']", "MODEL.DETR.NUM_LEVELS", 1]
    train(build_train_arguments(shapes_dataset, tmp_path, *opts, steps=1))
    assert "an input has only 1 tokens" in (tmp_path / "log.txt").read_text()
