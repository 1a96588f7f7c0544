"""Settings and weights that checkpoints store, and the detection of corrupt checkpoints."""

import json
import shutil

import pytest
import torch

from detr2proj import Predictor, UserError, load_config
from detr2proj.cli import train
from detr2proj.core.losses.class_losses import FocalLoss
from detr2proj.data import DetrDatasetMapper
from detr2proj.modeling import CLASS_LOSS
from tests.support.runs import (
    build_train_arguments,
    read_final_weights,
)


def read_predictions(directory):
    return json.loads((directory / "coco_instances_results.json").read_text())


@pytest.mark.parametrize("flags", [[], ["--config-file", "detr_r50"]], ids=["no_config", "other_config"])
def test_evaluation_loads_settings_from_checkpoint(flags, shapes_dataset, trained_run, tmp_path):
    opts = ["MODEL.WEIGHTS", str(trained_run / "model_final.pth"), "MODEL.DEVICE", "cpu", "OUTPUT_DIR", str(tmp_path)]
    train([*flags, "--eval-only", "--val-data", str(shapes_dataset / "val.json"), *opts])
    assert read_predictions(tmp_path / "inference") == read_predictions(trained_run / "inference")
    assert ("MIN_SIZE_TEST is the checkpoint's 64" in (tmp_path / "log.txt").read_text()) == bool(flags)


def test_evaluation_logs_override_and_backs_up_previous_results(shapes_dataset, trained_run, tmp_path):
    shutil.copytree(trained_run / "inference", tmp_path / "inference")
    opts = ["MODEL.WEIGHTS", trained_run / "model_final.pth", "MODEL.DETR.DECODER.REFINE", "none"]
    train(build_train_arguments(shapes_dataset, tmp_path, "--eval-only", *opts))
    (backup_directory,) = tmp_path.glob("inference_until_*")
    assert (
        read_predictions(backup_directory)
        == read_predictions(trained_run / "inference")
        != read_predictions(tmp_path / "inference")
    )
    assert "DECODER.REFINE is overridden to 'none'" in (tmp_path / "log.txt").read_text()


def test_predictor_applies_class_names_and_clips_boxes(trained_run, shapes_dataset):
    predictor = Predictor(trained_run / "model_final.pth", opts=["MODEL.DETR.CLASS_NAMES", list("abcd")])
    predictor.model.transformer.decoder.heads.boxes[0].last.bias.data[2:] += 3
    boxes = predictor(shapes_dataset / "images/val_0001.jpg", threshold=0).pred_boxes.tensor
    assert predictor.class_names == list("abcd") and boxes.min() == 0 and boxes.amax(0)[2:].tolist() == [120, 90]


def test_evaluation_predicts_on_file_without_annotations(shapes_dataset, trained_run, tmp_path):
    contents = json.loads((shapes_dataset / "val.json").read_text())
    del contents["annotations"]
    (tmp_path / "images").symlink_to(shapes_dataset / "images")
    (tmp_path / "test-dev.json").write_text(json.dumps(contents))
    opts = ["--val-data", tmp_path / "test-dev.json", "MODEL.WEIGHTS", trained_run / "model_final.pth"]
    train(build_train_arguments(shapes_dataset, tmp_path, "--eval-only", *opts))
    assert read_predictions(tmp_path / "inference") == read_predictions(trained_run / "inference")
    assert json.loads((tmp_path / "inference/report.json").read_text())["AP"] is None


def test_mapper_downscale_limit_covers_training_input_size():
    default, large = (
        DetrDatasetMapper(load_config("dino_tiny", opts), True) for opts in ([], ["INPUT.MIN_SIZE_TRAIN", "(960,)"])
    )
    assert (default.shrink_to, large.shrink_to) == (480, 960)
    assert "short_sides=[400]" in str(default.augmentations) and "short_sides=[960]" in str(large.augmentations)


def test_timm_backbone_uses_pretrained_normalisation(shapes_dataset, tmp_path):
    opts = ["MODEL.BACKBONE.NAME", "build_timm_backbone", "MODEL.TIMM.NAME", "tf_mobilenetv3_small_100.in1k"]
    train(build_train_arguments(shapes_dataset, tmp_path, *opts, steps=1))
    train(build_train_arguments(shapes_dataset, tmp_path, "--resume", *opts, steps=2))
    model = Predictor(tmp_path / "model_final.pth").model
    assert model.pixel_mean.tolist() == model.pixel_std.tolist() == [127.5] * 3


def test_loss_parameters_are_trained_and_saved(shapes_dataset, tmp_path):
    class ScaledLoss(torch.nn.Module):
        has_background, probabilities, cost = False, staticmethod(torch.sigmoid), staticmethod(FocalLoss().cost)

        def __init__(self, cfg):
            super().__init__()
            self.scale = torch.nn.Parameter(torch.ones(()))

        def forward(self, logits, targets, num_objects):
            return FocalLoss()(logits * self.scale, targets, num_objects)

    for _ in range(2):  # simulates re-executing a notebook cell
        CLASS_LOSS.named("scaled")(ScaledLoss)
    with pytest.raises(AssertionError, match="already registered"):
        CLASS_LOSS.named("focal")(ScaledLoss)
    train(build_train_arguments(shapes_dataset, tmp_path, "MODEL.DETR.LOSS.NAME", "scaled", "SOLVER.WEIGHT_DECAY", 0))
    assert read_final_weights(tmp_path)["criterion.class_loss.scale"] != 1


def test_fine_tuning_logs_dropped_classes(shapes_dataset, trained_run, tmp_path):
    for name in ("train.json", "val.json"):
        (tmp_path / name).write_text((shapes_dataset / name).read_text().replace('"star"', '"comet"'))
    (tmp_path / "images").symlink_to(shapes_dataset / "images")
    train(build_train_arguments(tmp_path, tmp_path, "MODEL.WEIGHTS", trained_run / "model_final.pth", steps=1))
    assert "removed from the model: star." in (tmp_path / "log.txt").read_text()


@pytest.mark.parametrize("corruption", ["bit_flip", "nan"])
def test_corrupt_checkpoint_is_rejected_and_resume_falls_back(corruption, shapes_dataset, tmp_path):
    opts = ["SOLVER.CHECKPOINT_PERIOD", 1]
    train(build_train_arguments(shapes_dataset, tmp_path, *opts))
    checkpoint = torch.load(path := tmp_path / "model_final.pth")
    tensor = checkpoint["model"]["transformer.query_init.project.weight"]
    if corruption == "nan":
        tensor[0, 0] = torch.nan
        torch.save(checkpoint, path)
    else:
        content = bytearray(path.read_bytes())
        content[content.index(tensor.numpy().tobytes())] ^= 1
        path.write_bytes(content)
    with pytest.raises(UserError, match="model_final.pth' (is corrupt|contains non-finite values)"):
        Predictor(path)
    train(build_train_arguments(shapes_dataset, tmp_path, "--resume", *opts))
    assert "Resuming after iteration 0" in (tmp_path / "log.txt").read_text()
