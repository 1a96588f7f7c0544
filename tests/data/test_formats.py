"""All annotation formats load to the same dataset."""

import json
import shutil

import pytest

from detr2proj import UserError
from detr2proj.cli import main, train
from tests.support import exports
from tests.support.datasets import (
    TRAIN_ANNOTATIONS,
    VAL_ANNOTATIONS,
    assert_annotations_equal,
    export_dataset,
    open_dataset,
    score_ground_truth,
)
from tests.support.exports import CLASSES, WRITERS
from tests.support.runs import build_train_arguments


@pytest.mark.parametrize("write_split", WRITERS)
def test_reader_preserves_boxes_and_ground_truth_scores_ap_100(write_split, tmp_path):
    root = export_dataset(write_split, tmp_path / "test set")
    for role, objects_by_image in (("train", TRAIN_ANNOTATIONS), ("val", VAL_ANNOTATIONS)):
        dataset = open_dataset(root, role, hold_out=0.2)
        assert_annotations_equal(dataset, objects_by_image)
        assert score_ground_truth(dataset.remap_classes(CLASSES), tmp_path)["AP"] == pytest.approx(100)
    assert open_dataset(root).class_names == CLASSES


@pytest.mark.parametrize("write_split", WRITERS)
def test_reader_accepts_bom_crlf_whitespace_and_appledouble_files(write_split, tmp_path):
    root = export_dataset(write_split, tmp_path)
    for path in [path for path in tmp_path.rglob("*") if path.suffix in (".json", ".xml", ".txt", ".yaml")]:
        text = path.read_text(encoding="utf-8")
        text = text.replace(" ", " \t") if path.parent.name == "labels" else text
        path.write_bytes(f"\n{text}\n".replace("\n", " \r\n\r\n").encode("utf-8-sig"))
        path.with_name(f"._{path.name}").write_bytes(b"\0\5\26\7")
    assert_annotations_equal(open_dataset(root), TRAIN_ANNOTATIONS)


@pytest.mark.parametrize("write_split", WRITERS)
def test_missing_image_error_names_file(write_split, tmp_path):
    root = export_dataset(write_split, tmp_path)
    next(tmp_path.rglob("c.jpg")).unlink()
    with pytest.raises(UserError, match=r"\bc\.(jpg|xml|txt|json)"):
        open_dataset(root)


@pytest.mark.parametrize("write_split", WRITERS)
def test_dataset_root_trains_and_evaluates_without_modification(write_split, tmp_path, capsys):
    root = export_dataset(write_split, tmp_path / "data")
    original_contents = {path: path.read_bytes() for path in (tmp_path / "data").rglob("*") if path.is_file()}
    arguments = build_train_arguments(tmp_path, tmp_path / "run")
    arguments[2:6] = ["--train-data", root]
    train(arguments)
    log = (tmp_path / "run/log.txt").read_text()
    assert "Start inference on 1 " in log and "150 objects, but the model has 12 queries" in log
    main(["check-data", root, "--output", str(tmp_path / "sheets")])
    assert "152 objects, at most 150 in an image" in capsys.readouterr().out
    assert sorted(path.name for path in (tmp_path / "sheets").iterdir()) == ["samples_train.png", "samples_val.png"]
    assert original_contents == {path: path.read_bytes() for path in (tmp_path / "data").rglob("*") if path.is_file()}


@pytest.mark.parametrize("write_split", WRITERS)
def test_missing_validation_split_uses_hold_out(write_split, tmp_path):
    objects_by_image = {f"{n}.jpg": [("wasp", 9, 9, 10 + n, 20 + k) for k in range(n % 3)] for n in range(10)}
    write_split(tmp_path, "train", objects_by_image)
    splits = [open_dataset(str(tmp_path), role, hold_out=0.2) for role in ("train", "val")]
    names = [[path.split("/")[-1] for path in split.files] for split in splits]
    assert 0 < len(names[1]) < len(names[0]) and sorted(names[0] + names[1]) == list(objects_by_image)
    for split, split_names in zip(splits, names, strict=True):
        assert_annotations_equal(split, {name: objects_by_image[name] for name in split_names})


@pytest.mark.parametrize(
    ("write_split", "split_path"),
    [
        (exports.write_roboflow_coco, "valid"),
        (exports.write_roboflow_coco, "valid/_annotations.coco.json"),
        (exports.write_pascal_voc, "ImageSets/Main/val.txt"),
        (exports.write_yolo, "data.yaml"),
        (exports.write_yolo, "valid"),
        (exports.write_yolo, "valid/images"),
        (exports.write_labelme, "valid"),
    ],
)
def test_open_dataset_accepts_path_of_single_split(write_split, split_path, tmp_path):
    assert_annotations_equal(
        open_dataset(f"{export_dataset(write_split, tmp_path)}/{split_path}", "val"), VAL_ANNOTATIONS
    )


@pytest.mark.parametrize(
    ("annotation_path", "image_directory"),
    [
        ("annotations/instances_default.json", "images/default"),  # CVAT
        ("annotations/instances_val2017.json", "val2017"),  # COCO
        ("result.json", "images"),  # Label Studio
        ("labels.json", "data"),  # FiftyOne
    ],
)
def test_coco_reader_supports_alternative_layouts(annotation_path, image_directory, tmp_path):
    exports.write_roboflow_coco(tmp_path, image_directory, VAL_ANNOTATIONS)
    (tmp_path / annotation_path).parent.mkdir(exist_ok=True)
    (tmp_path / image_directory / "_annotations.coco.json").rename(tmp_path / annotation_path)
    for path in (tmp_path, tmp_path / annotation_path):
        assert_annotations_equal(open_dataset(str(path), "val"), VAL_ANNOTATIONS)


def test_yolo_reader_supports_alternative_layouts(tmp_path):
    label_studio, darknet, list_layout = (tmp_path / name / "in" / "here" for name in "abc")
    exports.write_yolo(list_layout, "train", VAL_ANNOTATIONS)
    (list_layout / "data.yaml").write_text("path: .\ntrain: train.txt\nnames:\n  0: bé e\n  1: no\n  2: wasp", "utf-8")
    (list_layout / "train.txt").write_text("data/train/images/d.jpg\n")
    shutil.copytree(list_layout / "train", label_studio)
    for subdirectory in ("images", "labels"):
        shutil.copytree(label_studio / subdirectory, darknet / "obj_train_data", dirs_exist_ok=True)
    for path in (label_studio / "classes.txt", darknet / "obj.names"):
        path.write_text("\n".join(CLASSES), "utf-8")
    (label_studio / "labels/d.txt").write_text(
        "2 0 0 0.25 0.1 0.1 0.375\n1 0.35 0.46875 0.1 0.0625"
    )  # a polygon, a box
    for root in (label_studio, darknet, list_layout):
        assert_annotations_equal(open_dataset(str(root)), VAL_ANNOTATIONS)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("3 0.5 0.5 0.1 0.1", "no class id 3"),
        ("0 50 50 10 10", "fractions"),
        ("0 0,5 0,5 0,1 0,1", "0,5"),
        ("0 0.5 0.5 0.1", "expected a class"),
    ],
)
def test_invalid_yolo_line_error_names_file_and_line(line, message, tmp_path):
    root = export_dataset(exports.write_yolo, tmp_path)
    (tmp_path / "train/labels/c.txt").write_text(f"0 0.5 0.5 0.1 0.1\n\n{line}")
    with pytest.raises(UserError, match=f"c.txt', line 3 .*{message}"):
        open_dataset(root)


def test_labelme_reader_handles_circles_groups_and_points(tmp_path):
    exports.write_labelme(tmp_path, "", VAL_ANNOTATIONS)
    shapes = [
        dict(label="a", shape_type="circle", points=[[50, 50], [53, 54]]),
        dict(label="b", group_id=1, points=[[10, 10], [20, 10], [20, 30]]),
        dict(label="b", group_id=1, points=[[60, 15], [70, 15], [70, 40]]),
        dict(label="c", shape_type="point", points=[[1, 1]]),
    ]
    (tmp_path / "d.json").write_text(json.dumps(dict(shapes=shapes, imagePath="d.jpg")))
    assert_annotations_equal(open_dataset(str(tmp_path)), {"d.jpg": [("a", 45, 45, 10, 10), ("b", 10, 10, 60, 30)]})


def test_open_dataset_rejects_missing_or_ambiguous_annotations(shapes_dataset, tmp_path):
    with pytest.raises(UserError, match="Found no labels"):
        open_dataset(str(shapes_dataset / "images"))
    for name in ("one.json", "two.json"):
        shutil.copy(shapes_dataset / "val.json", tmp_path / name)
    with pytest.raises(UserError, match="Ambiguous annotation file: .*one.json.*two.json"):
        open_dataset(str(tmp_path))


def test_yolo_reader_ignores_missing_splits_in_roboflow_yaml(tmp_path):
    exports.write_yolo(tmp_path, "train", TRAIN_ANNOTATIONS)
    paths = "train: /drive/yolo_training/train/images\nval: ../valid/images\ntest: null\n"
    (tmp_path / "data.yaml").write_text(f"{paths}names: {CLASSES}", "utf-8")
    assert len(open_dataset(str(tmp_path), "val", hold_out=0.2)) == 1


def test_yolo_reader_rejects_split_without_label_files(tmp_path):
    root = export_dataset(exports.write_yolo, tmp_path)
    (tmp_path / "valid/labels").rename(tmp_path / "valid/elsewhere")
    with pytest.raises(UserError, match="No image in .*valid/images"):
        open_dataset(root, "val")


def test_yolo_reader_ignores_unrelated_files_in_labelimg_directory(tmp_path):
    root = tmp_path / "in" / "here"
    exports.write_yolo(root, "", TRAIN_ANNOTATIONS)
    (root / "data.yaml").unlink()
    (root / "labels/classes.txt").write_text("\n".join(CLASSES), "utf-8")
    exports.write_pascal_voc(
        root / "output", "first_try", VAL_ANNOTATIONS
    )  # unrelated XML files and an image outside the dataset
    assert_annotations_equal(open_dataset(str(root)), TRAIN_ANNOTATIONS)
    (root / "output/classes.txt").write_text("wasp\nno")
    with pytest.raises(UserError, match="assign conflicting class ids"):
        open_dataset(f"{root}/")


def test_evaluation_excludes_training_images_without_validation_split(tmp_path):
    exports.write_labelme(tmp_path / "data", "", TRAIN_ANNOTATIONS)
    arguments = build_train_arguments(tmp_path, tmp_path / "run")
    train([*arguments[:2], "--train-data", str(tmp_path / "data"), *arguments[6:]])
    evaluation_flags = ["--eval-only", "--resume", "--val-data", str(tmp_path / "data")]
    train([*arguments[:2], *evaluation_flags, *arguments[6:]])
    assert (tmp_path / "run/log.txt").read_text().count("Start inference on 1 ") == 2
    for split in ("train", "test"):
        exports.write_labelme(tmp_path / "other", split, TRAIN_ANNOTATIONS)
    with pytest.raises(UserError, match="no validation split, only test and train"):
        open_dataset(str(tmp_path / "other"), "val")
