"""Training, resuming and prediction for both segmentation tasks."""

import json
import shutil

import numpy as np
import pytest
import torch
from detectron2.data import MetadataCatalog
from detectron2.utils.visualizer import Visualizer
from PIL import Image
from pycocotools import mask as coco_mask

from detr2proj import Predictor
from detr2proj.cli import train
from detr2proj.visualization.video import create_video
from tests.support.panoptic import write_panoptic_dataset
from tests.support.runs import build_train_arguments, read_final_weights, run_predict_command

ALL_SEGMENTS = ["MODEL.DETR.MASKS.PANOPTIC_THRESHOLD", 0]  # an untrained model has no confident query


@pytest.fixture(scope="module")
def panoptic_dataset(tmp_path_factory):
    """Its first training image has no segments."""
    directory = tmp_path_factory.mktemp("panoptic")
    write_panoptic_dataset(directory / "val.json", [4, 5])
    contents = json.loads(write_panoptic_dataset(directory / "train.json", range(4)).read_text())
    contents["annotations"][0]["segments_info"] = []
    (directory / "train.json").write_text(json.dumps(contents))
    return directory


@pytest.fixture(scope="module")
def panoptic_run(panoptic_dataset, tmp_path_factory):
    directory = tmp_path_factory.mktemp("panoptic_run")
    train(build_train_arguments(panoptic_dataset, directory, *ALL_SEGMENTS, config="detr_r50_panoptic"))
    return directory


@pytest.mark.parametrize(
    ("config", "metric"), [("ease_mask_dino_r50", "panoptic_seg/PQ"), ("ease_mask_dino_tiny", "segm/AP")]
)
def test_two_process_run_resumes_exactly(config, metric, panoptic_dataset, tmp_path):
    opts = ["--num-gpus", 2, "SOLVER.CHECKPOINT_PERIOD", 2, "DATALOADER.FILTER_EMPTY_ANNOTATIONS", False]
    train(build_train_arguments(panoptic_dataset, tmp_path / "complete", *opts, config=config, steps=4))
    (tmp_path / "resumed").mkdir()
    shutil.copy(tmp_path / "complete/model_0000001.pth", tmp_path / "resumed")
    train(build_train_arguments(panoptic_dataset, tmp_path / "resumed", "--resume", *opts, config=config, steps=4))
    assert "Resuming after iteration 1" in (tmp_path / "resumed/log.txt").read_text()
    torch.testing.assert_close(
        *(read_final_weights(tmp_path / name) for name in ("complete", "resumed")), atol=0, rtol=0
    )
    scores = json.loads((tmp_path / "resumed/metrics.json").read_text().splitlines()[-1])
    assert torch.load(tmp_path / "resumed/model_best.pth")["score"] == scores[metric]


def test_box_checkpoint_starts_frozen_mask_stage(panoptic_dataset, tmp_path):
    box_opts = [
        "MODEL.DETR.TASK",
        "box",
        "MODEL.DETR.MASK_HEAD",
        "none",
        "MODEL.DETR.LOSS.TERMS",
        "['ce','bbox','giou']",
    ]
    train(build_train_arguments(panoptic_dataset, tmp_path / "box", *box_opts, config="detr_r50_panoptic"))
    opts = ["MODEL.DETR.MASKS.FREEZE_DETECTOR", True, "MODEL.WEIGHTS", tmp_path / "box/model_final.pth"]
    opts += ["SOLVER.CHECKPOINT_PERIOD", 1]
    train(build_train_arguments(panoptic_dataset, tmp_path / "mask", *opts, config="detr_r50_panoptic"))
    box_weights, weights = read_final_weights(tmp_path / "box"), read_final_weights(tmp_path / "mask")
    torch.testing.assert_close({key: weights[key] for key in box_weights}, box_weights, atol=0, rtol=0)
    key = "transformer.mask_head.output.weight"
    assert not torch.equal(weights[key], torch.load(tmp_path / "mask/model_0000000.pth")["model"][key])


def test_freezing_untrained_classes_is_rejected(panoptic_run, shapes_dataset, tmp_path):
    opts = ["MODEL.DETR.MASKS.FREEZE_DETECTOR", True, "MODEL.WEIGHTS", panoptic_run / "model_final.pth"]
    with pytest.raises(SystemExit, match="FREEZE_DETECTOR would freeze .*class 'ellipse'"):
        train(build_train_arguments(shapes_dataset, tmp_path, *opts, config="detr_r50_panoptic"))


def test_evaluation_report_has_mask_ap_and_pq(panoptic_run, panoptic_dataset, tmp_path):
    opts = ["MODEL.WEIGHTS", str(panoptic_run / "model_final.pth"), "OUTPUT_DIR", str(tmp_path)]
    train(["--eval-only", "--val-data", str(panoptic_dataset / "val.json"), *opts])
    report = json.loads((tmp_path / "inference/report.json").read_text())
    scores = json.loads((panoptic_run / "metrics.json").read_text().splitlines()[-1])
    reported = np.array([report["panoptic_seg"]["PQ"], report["segm"]["AP"]], float)  # null becomes NaN
    np.testing.assert_array_equal(reported, [scores["panoptic_seg/PQ"], scores["segm/AP"]])
    assert report["AP_per_class"]["sky"] is None


def test_predictor_returns_detectron2_masks_and_segments(panoptic_run, panoptic_dataset):
    predictor = Predictor(panoptic_run / "model_final.pth")
    predictor.model.transformer.decoder.heads.classes[0].weight.data.zero_()
    bias, pixels = predictor.model.transformer.decoder.heads.classes[0].bias.data, np.zeros((45, 70, 3), np.uint8)
    for class_name, instance_count in (("sky", 0), ("disc", 12)):
        bias.zero_()[predictor.class_names.index(class_name)] = 9
        output = predictor.predict(pixels)
        ids, segments = output["panoptic_seg"]
        assert output["instances"].pred_masks.shape == (instance_count, 45, 70)
        assert ids.unique().tolist() == [segment["id"] for segment in segments]
        assert {segment["isthing"] for segment in segments} == {class_name == "disc"}
        visualizer = Visualizer(pixels, MetadataCatalog.get(predictor.cfg.DATASETS.TEST[0]))
        assert visualizer.draw_panoptic_seg(ids, segments).ax.texts[0].get_text() == class_name
        assert len(visualizer.draw_instance_predictions(output["instances"]).ax.texts) >= instance_count
    assert predictor(pixels, threshold=1).pred_masks.shape == (0, 45, 70)


def test_predict_command_writes_rle_masks_for_images_and_video(panoptic_run, panoptic_dataset, tmp_path):
    checkpoint_path, image_path = panoptic_run / "model_final.pth", panoptic_dataset / "images/4.jpg"
    with create_video(tmp_path / "clip.mp4", 5) as writer:
        writer.write_frame(0, np.asarray(Image.open(image_path)))
    opts = ["MODEL.DETR.STUFF_CLASSES", "[]"]
    run_predict_command(checkpoint_path, tmp_path / "out", image_path, tmp_path / "clip.mp4", "--opts", *opts)
    expected = Predictor(checkpoint_path, opts=opts).predict(image_path, threshold=0)
    record = json.loads((tmp_path / "out/4.json").read_text())
    masks = [coco_mask.decode(detection["mask"]) for detection in record["detections"]]
    assert len(masks) == 12 and np.array_equal(masks, expected["instances"].pred_masks)
    ids = sum(id_ * coco_mask.decode(segment["mask"]) for id_, segment in enumerate(record["segments"], 1))
    assert np.array_equal(ids, expected["panoptic_seg"][0])
    (frame,) = json.loads((tmp_path / "out/clip.json").read_text())["frames"]
    assert frame["detections"][0]["mask"]["size"] == frame["segments"][0]["mask"]["size"] == [60, 80]
