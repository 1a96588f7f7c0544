"""Trains, resumes, compiles and runs PETR on generated scenes."""

import json
import math
import shutil

import pytest
import torch

from detr2proj import Predictor, UserError
from detr2proj.cli import main, train
from detr2proj.core.boxes3d import Box3dCoder, encode_boxes
from detr2proj.core.regions import use_compiler
from detr2proj.data.multi_view.mapper import MultiViewMapper
from detr2proj.data.multi_view.nuscenes import NuScenesSource
from detr2proj.modeling.acceleration.compilation import RegionCompiler
from detr2proj.modeling.tasks.collate import ShapeBuckets
from tests.support.models import SMALL_MODEL_OPTS, build_small_config, build_small_model
from tests.support.runs import read_final_weights

OPTS = [*SMALL_MODEL_OPTS, "MODEL.DETR.ENCODER.NUM_LAYERS", 0, "MODEL.DETR.IN_FEATURES", "['res2','res3']", "SEED", 1]
OPTS += ["MODEL.WEIGHTS", "", "MODEL.RESNETS.NORM", "GN", "DATALOADER.NUM_WORKERS", 0, "SOLVER.IMS_PER_BATCH", 2]


def train_petr(root, directory, *extra_arguments):
    arguments = ["--config-file", "ease_petr_r50", "--train-data", root, *OPTS, "SOLVER.MAX_ITER", 4]
    train(
        [str(item) for item in (*arguments, "SOLVER.CHECKPOINT_PERIOD", 2, "OUTPUT_DIR", directory, *extra_arguments)]
    )


@pytest.fixture(scope="module")
def petr_run(scenes_root, tmp_path_factory):
    train_petr(scenes_root, directory := tmp_path_factory.mktemp("petr"))
    return directory


def test_petr_run_resumes_exactly(scenes_root, petr_run, tmp_path):
    shutil.copy(petr_run / "model_0000001.pth", tmp_path)
    train_petr(scenes_root, tmp_path, "--resume")
    torch.testing.assert_close(read_final_weights(tmp_path), read_final_weights(petr_run), rtol=0, atol=0)
    report = json.loads((tmp_path / "inference/report.json").read_text())
    assert report["images"] == 4 and 0 <= report["box3d"]["NDS"] < 100 and len(report["box3d"]["AP_per_class"]) == 10


def test_petr_in_two_processes_equals_one(scenes_root, petr_run, tmp_path):
    train_petr(scenes_root, tmp_path, "--num-gpus", 2)
    losses = [
        json.loads((path / "metrics.json").read_text().splitlines()[0])["total_loss"] for path in (tmp_path, petr_run)
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
    assert len(json.loads((tmp_path / "inference/results_nusc.json").read_text())["results"]) == 4


def test_predictor_and_command_equal_the_evaluated_model(scenes_root, petr_run, tmp_path):
    predictor, record = Predictor(petr_run / "model_final.pth"), NuScenesSource(str(scenes_root)).open_dataset("val")[0]
    files = [view["file_name"] for view in record["views"]]
    instances = predictor(files, threshold=0, cameras=record["lidar_to_image"][:, :3])
    results = json.loads((petr_run / "inference/results_nusc.json").read_text())["results"][record["image_id"]]
    assert instances.scores.tolist() == pytest.approx([row["detection_score"] for row in results], abs=1e-5)
    assert instances.pred_boxes3d[0, 3:6].tolist() == pytest.approx(results[0]["size"], abs=1e-4)
    with pytest.raises(UserError, match="list of views and their `cameras`"):
        predictor(files[0])
    with pytest.raises(UserError, match="must be 6 finite"):
        predictor(files, cameras=record["lidar_to_image"][:5])
    main(
        [
            "predict",
            str(scenes_root),
            "--weights",
            str(petr_run / "model_final.pth"),
            "--output",
            str(tmp_path),
            "--threshold",
            "0",
        ]
    )
    assert len([*tmp_path.glob("*.jpg")]) == 4
    assert len(json.loads(next(tmp_path.glob("*.json")).read_text())["detections"]) == 12


@pytest.mark.parametrize("name", ["ease_petr_r50", "ease_petr_tiny"])
def test_petr_compiles_without_graph_breaks_or_host_reads(name, scenes_root):
    settings = {
        "DROPOUT": 0,
        "DECODER.NUM_LAYERS": 2,
        "ENCODER.NUM_LAYERS": 0,
        "NUM_CLASSES": 10,
        "IN_FEATURES": ["res2"],
    }
    model, compiler = build_small_model(name, settings), RegionCompiler()
    compiler.backend, mapper = "eager", MultiViewMapper(build_small_config(name, settings))
    records = [mapper(NuScenesSource(str(scenes_root)).open_dataset()[index]) for index in range(2)]
    records[1]["instances"] = records[1]["instances"][:0]
    batch = model.task.collate_records(records, ShapeBuckets(64, 50))
    with use_compiler(compiler):
        compiled_losses = model(batch)
    assert compiler.compiled and not compiler.failed
    torch.testing.assert_close(compiled_losses, model(model.task.collate_records(records)))
    sum(compiled_losses.values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters() if parameter.requires_grad)
    assert all(loss.is_meta for loss in model.to("meta")(batch).values())


@pytest.mark.parametrize(("yaw", "expected"), [(0, 0.3913), (math.pi / 6, 0.3552)])
def test_overlap_is_the_iou_of_axis_aligned_footprints(yaw, expected):
    codes = encode_boxes(torch.tensor([[0, 0, 0, 2, 4, 1, 0, 0, 0], [1, 0.5, 3, 2, 4, 1, yaw, 0, 0]]))
    assert Box3dCoder(()).compute_iou(*codes).item() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("petr_r50", {"DENOISING.NUM": 10}, "DENOISING.NUM 10 needs"),
        ("petr_r50", {"LOSS.TERMS": ["ce", "giou"]}, "needs 2D boxes"),
        ("detr_r50", {"NECK": "camera"}, "needs calibrated cameras"),
    ],
)
def test_mixing_2d_and_3d_parts_is_rejected(name, settings, message):
    with pytest.raises(UserError, match=message):
        build_small_model(name, settings | {"ENCODER.NUM_LAYERS": 0})
