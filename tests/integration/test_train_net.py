"""End-to-end tests of the train_net.py command."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

from detr2proj import Predictor, UserError
from detr2proj.cli import train
from detr2proj.data.images import read_image
from detr2proj.modeling.classes import COCO_CLASSES
from tests.support.models import ROOT, get_config_path
from tests.support.runs import SMALL_IMAGE_OPTS, build_train_arguments


def test_train_writes_detectron2_files_and_checkpoint_metadata(trained_run):
    names = {path.name for path in trained_run.iterdir()}
    assert {"model_final.pth", "last_checkpoint", "metrics.json", "config.yaml", "log.txt"} <= names
    assert any(name.startswith("events.out.tfevents") for name in names)
    assert "copypaste: AP,AP50,AP75,APs,APm,APl" in (trained_run / "log.txt").read_text()
    checkpoint = torch.load(trained_run / "model_final.pth", weights_only=True)
    assert (checkpoint["format_version"], checkpoint["iteration"]) == (1, 1)
    assert checkpoint["class_names"] == ["ellipse", "rectangle", "triangle", "star"]
    assert "PLUGIN: ease" in checkpoint["config"] and "transformer.query_init.project.weight" in checkpoint["model"]


def test_eval_only_and_predictor_reproduce_final_evaluation(trained_run, shapes_dataset, tmp_path):
    train(
        build_train_arguments(shapes_dataset, tmp_path, "--eval-only", "MODEL.WEIGHTS", trained_run / "model_final.pth")
    )
    training_detections, eval_only_detections = (
        json.loads((run_directory / "inference/coco_instances_results.json").read_text())
        for run_directory in (trained_run, tmp_path)
    )
    assert training_detections == eval_only_detections and len(eval_only_detections) == 3 * 48

    predictor, path = Predictor(trained_run / "model_final.pth"), shapes_dataset / "images" / "val_0001.jpg"
    instances = predictor(path, threshold=0)
    assert instances.scores.tolist() == pytest.approx([detection["score"] for detection in eval_only_detections[:48]])
    assert instances.pred_boxes.tensor[0, :2].tolist() == pytest.approx(eval_only_detections[0]["bbox"][:2])
    assert len(predictor(read_image(path)[0], threshold=instances.scores[4].item())) == 5
    with pytest.raises(UserError, match="uint8"):
        predictor(np.zeros((20, 20, 3)))


@pytest.mark.parametrize(
    ("extra_arguments", "message"),
    [
        (["--train-data", "nowhere.json"], "'nowhere.json' is neither a path.*--train-data"),
        (["--val-data", "coco_2017_val"], "instances_val2017.json.*DETECTRON2_DATASETS"),
        (["--config-file", "nothing.yaml"], "no config file 'nothing.yaml'"),
        (["--num-gpus", 99, "MODEL.DEVICE", "cuda"], "Requested 99 GPU"),
        (["--eval-only"], "no weights to load.*MODEL.WEIGHTS"),
        (["--eval-only", "MODEL.WEIGHTS", "hf://timm/resnet18.tv_in1k"], "no detector weights"),
        (
            ["--eval-only", "MODEL.WEIGHTS", "TRAINED", "MODEL.DETR.FEED_FORWARD_DIM", 48],
            "(?s)does not match.*shape mismatch",
        ),
        (["MODEL.WEIGHTS", "missing.pth"], "no file 'missing.pth'"),
        (["MODEL.DETR.DECODER.CROSS_ATTENTION", "magic"], "'magic'.*deformable"),
        (["MODEL.DETR.NO_SUCH_KEY", 1], "no config key MODEL.DETR.NO_SUCH_KEY"),
        (["SOLVER.MAX_ITER", "many"], "SOLVER.MAX_ITER takes a value like"),
        (["SOLVER.MAX_ITER"], "pairs"),
    ],
)
def test_train_rejects_invalid_arguments_before_first_step(
    extra_arguments, message, shapes_dataset, trained_run, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    extra_arguments = [trained_run / "model_final.pth" if item == "TRAINED" else item for item in extra_arguments]
    with pytest.raises(SystemExit, match=message):
        train(build_train_arguments(shapes_dataset, tmp_path, *extra_arguments))
    assert not (tmp_path / "metrics.json").exists() or not (tmp_path / "metrics.json").read_text()


def test_train_rejects_output_directory_of_existing_run(shapes_dataset, trained_run):
    with pytest.raises(SystemExit, match="--resume"):
        train(build_train_arguments(shapes_dataset, trained_run))


def test_published_config_runs_on_standard_coco_layout(shapes_dataset, tmp_path):
    (tmp_path / "coco" / "annotations").mkdir(parents=True)
    for split in ("train", "val"):
        contents = json.loads((shapes_dataset / f"{split}.json").read_text())
        contents["categories"] = [{"id": id_, "name": name} for id_, name in COCO_CLASSES.items()]
        (tmp_path / f"coco/annotations/instances_{split}2017.json").write_text(json.dumps(contents))
        (tmp_path / f"coco/{split}2017").symlink_to(shapes_dataset / "images")
    command = [
        sys.executable,
        ROOT / "train_net.py",
        "--config-file",
        get_config_path("ease_dino_r50"),
        *SMALL_IMAGE_OPTS,
    ]
    for extra_arguments in (
        ["SOLVER.MAX_ITER", "2"],
        ["--eval-only", "MODEL.WEIGHTS", "output/ease_dino_r50/model_final.pth"],
    ):
        environment = os.environ | {"DETECTRON2_DATASETS": str(tmp_path)}
        result = subprocess.run(
            [*command, *extra_arguments], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert result.returncode == 0 and "copypaste: Task: bbox" in result.stdout, result.stderr
        assert "Traceback" not in result.stderr + result.stdout
    shutil.rmtree(tmp_path / "output")
