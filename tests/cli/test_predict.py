import json

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from detr2proj.core.boxes import compute_iou, convert_from_corners
from tests.support.checkpoints import CLASS_NAMES
from tests.support.runs import run_predict_command


def read_detections(path):
    return json.loads(path.read_text())["detections"]


def test_predict_skips_unreadable_files_and_preserves_inputs(untrained_checkpoint, shapes_dataset, tmp_path, capsys):
    for name in ("a/x.jpg", "a/x.png", "a/deep/y.JPG", "b/x.jpg"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.open(shapes_dataset / "images/val_0001.jpg").save(tmp_path / name)
    for name in ("broken.jpg", "broken.mp4"):
        (tmp_path / "a" / name).write_text("neither")
    inputs = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    with pytest.raises(SystemExit, match="3 of 7 files"):
        run_predict_command(
            untrained_checkpoint, tmp_path / "a", tmp_path / "a", tmp_path / "b/x.jpg", tmp_path / "gone.jpg"
        )
    errors = capsys.readouterr().err
    assert all(name in errors for name in ("broken.jpg", "broken.mp4", "gone.jpg"))
    assert all(path.read_bytes() == contents for path, contents in inputs.items())
    results = list(tmp_path.rglob("*.json"))
    assert len({json.loads(path.read_text())["file"] for path in results}) == 4
    assert all(Image.open(path.with_suffix(".jpg")).size == (120, 90) for path in results)


def test_predict_applies_all_labels_and_nms_flags(untrained_checkpoint, shapes_dataset, tmp_path):
    for flags in ([], ["--all-labels"], ["--nms", 0.01]):
        run_predict_command(untrained_checkpoint, tmp_path, shapes_dataset / "images/val_0001.jpg", *flags)
    default, all_labels, suppressed = (
        read_detections(tmp_path / f"val_0001{number}.json") for number in ("", "-2", "-3")
    )
    assert (len(default), len(all_labels)) == (12, 60) and {detection["class"] for detection in all_labels} == set(
        CLASS_NAMES
    )
    assert suppressed[0] == default[0] == all_labels[0] and len(suppressed) < 12
    boxes = convert_from_corners(torch.tensor([detection["box"] for detection in suppressed]))
    classes = torch.tensor([detection["class_index"] for detection in suppressed])
    assert (compute_iou(boxes[:, None], boxes[None]) * (classes[:, None] == classes)).triu(1).max() < 0.02


def test_predict_writes_video_and_frame_detections(untrained_checkpoint, shapes_dataset, tmp_path):
    writer = cv2.VideoWriter(str(tmp_path / "clip.avi"), cv2.VideoWriter.fourcc(*"FFV1"), 5, (120, 90))
    frames = sorted((shapes_dataset / "images").glob("val*"))
    for frame in frames:
        writer.write(np.asarray(Image.open(frame))[..., ::-1].copy())
    writer.release()
    run_predict_command(untrained_checkpoint, tmp_path / "out", tmp_path / "clip.avi", frames[2])
    video = json.loads((tmp_path / "out/clip.json").read_text())
    assert video["fps"] == 5 and video["frames"][2]["detections"] == read_detections(tmp_path / "out/val_0003.json")
    assert cv2.VideoCapture(str(tmp_path / "out/clip.mp4")).get(cv2.CAP_PROP_FRAME_COUNT) == len(video["frames"]) == 3
