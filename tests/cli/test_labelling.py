"""`predict --format`, `--classes` and `--class-map`."""

import json
import shutil

import pytest
from PIL import Image

from detr2proj import Predictor, evaluate
from detr2proj.cli import train
from tests.support.datasets import open_dataset, save_with_exif_orientation
from tests.support.runs import run_predict_command


@pytest.fixture(scope="module")
def image_directory(shapes_dataset, tmp_path_factory):
    """Three images with one stem, of which one is stored rotated."""
    directory, sources = tmp_path_factory.mktemp("image_directory"), sorted(shapes_dataset.glob("images/val_*"))
    (directory / "nested").mkdir()
    shutil.copy(sources[0], directory / "a.jpg")
    Image.open(sources[1]).save(directory / "a.png")
    save_with_exif_orientation(Image.open(sources[2]), directory / "nested/a.jpg", 6)
    return directory


@pytest.mark.parametrize("format_name", ["coco", "yolo"])
def test_predictions_as_labels_score_100(format_name, trained_run, image_directory, tmp_path, capsys):
    weights, arguments = trained_run / "model_final.pth", [image_directory, "--format", format_name, "--all-labels"]
    run_predict_command(weights, tmp_path / "labels", *arguments)
    result = evaluate(weights=weights, val_data=tmp_path / "labels", opts=["OUTPUT_DIR", tmp_path / "evaluation"])
    assert len(open_dataset(str(tmp_path / "labels"))) == 3 and result.metrics["bbox"]["AP"] == pytest.approx(100)
    with pytest.raises(SystemExit):
        run_predict_command(weights, tmp_path / "labels", *arguments)


def test_classes_filter_keeps_only_the_named_classes(trained_run, image_directory, tmp_path):
    weights = trained_run / "model_final.pth"
    run_predict_command(weights, tmp_path, image_directory / "a.jpg", "--all-labels", "--classes", "star", "ellipse")
    names = [row["class"] for row in json.loads((tmp_path / "a.json").read_text())["detections"]]
    assert set(names) == {"star", "ellipse"} and len(names) == len(Predictor(weights)(image_directory / "a.jpg", 0)) / 2


def test_class_map_renames_merges_and_removes(trained_run, shapes_dataset, tmp_path):
    labels = json.loads((shapes_dataset / "val.json").read_text())
    for category, name in zip(labels["categories"], ["disc", "square", "oval", "noise"], strict=True):
        category["name"] = name
    (tmp_path / "val.json").write_text(json.dumps(labels))
    shutil.copytree(shapes_dataset / "images", tmp_path / "images")
    flags = [
        item
        for pair in ("disc=ellipse", "oval=ellipse", "square=rectangle", "noise=")
        for item in ("--class-map", pair)
    ]
    arguments = [
        "--eval-only",
        "--val-data",
        tmp_path / "val.json",
        *flags,
        "MODEL.WEIGHTS",
        trained_run / "model_final.pth",
    ]
    train([*map(str, arguments), "OUTPUT_DIR", str(tmp_path)])
    counts = [sum(row["category_id"] in ids for row in labels["annotations"]) for ids in ((1, 3), (2,))]
    classes = json.loads((tmp_path / "inference/report.json").read_text())["classes"]
    assert [row["objects"] for row in classes.values()] == [*counts, 0, 0]
