"""Tool-specific conventions of the annotation formats."""

import base64
import json
import math
import os
from pathlib import Path

import numpy as np
import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import register_pascal_voc

from detr2proj import UserError, load_config
from detr2proj.cli import main
from detr2proj.data import DetrDatasetMapper
from detr2proj.data.catalog import DataSource
from detr2proj.data.images import read_image
from tests.support import exports
from tests.support.datasets import VAL_ANNOTATIONS, assert_annotations_equal, open_dataset, score_ground_truth

SINGLE_OBJECT = [("wasp", 60, 50, 40, 20)]
TWO_OBJECTS = {"d.jpg": [*SINGLE_OBJECT, ("wasp", 5, 5, 20, 20)]}


def edit_json(path, modify):
    contents = json.loads(path.read_text())
    modify(contents)
    path.write_text(json.dumps(contents))


def edit_text(path, old, new):
    path.write_text(path.read_text().replace(old, new, 1))


def list_stems_by_split(root):
    return {
        name: sorted(Path(file).stem for file in read_split().files)
        for name, read_split in DataSource(str(root)).splits.items()
    }


def test_reader_converts_rotated_boxes_to_enclosing_boxes(tmp_path):
    exports.write_roboflow_coco(tmp_path / "coco", "", {"d.jpg": SINGLE_OBJECT})
    edit_json(
        tmp_path / "coco/_annotations.coco.json",
        lambda contents: contents["annotations"][0].update(attributes={"rotation": 90}),
    )
    for name in ("cvat", "rolabelimg"):
        exports.write_pascal_voc(tmp_path / name, "train", {"d.jpg": SINGLE_OBJECT})
    attribute = "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>"
    edit_text(tmp_path / "cvat/Annotations/d.xml", "</object>", f"{attribute}</object>")
    box = f"<robndbox><cx>80</cx><cy>60</cy><w>40</w><h>20</h><angle>{math.pi / 2}</angle></robndbox>"
    (tmp_path / "rolabelimg/Annotations/d.xml").write_text(
        f"<annotation><object><name>wasp</name>{box}</object></annotation>"
    )
    for name in ("coco", "cvat", "rolabelimg"):
        assert_annotations_equal(open_dataset(str(tmp_path / name)), {"d.jpg": [("wasp", 70, 40, 20, 40)]})


@pytest.mark.parametrize(("flag", "trained_count"), [("difficult", 2), ("ignore", 1)])
@pytest.mark.parametrize("write_split", [exports.write_roboflow_coco, exports.write_pascal_voc, exports.write_labelme])
def test_evaluation_ignores_flagged_object(write_split, flag, trained_count, tmp_path):
    write_split(tmp_path, "train", TWO_OBJECTS)
    if write_split is exports.write_pascal_voc:
        edit_text(tmp_path / "Annotations/d.xml", "</object>", f"<{flag}>1</{flag}></object>")
    elif write_split is exports.write_labelme:
        edit_json(tmp_path / "train/d.json", lambda contents: contents["shapes"][0].update(flags={flag: True}))
    else:
        edit_json(
            tmp_path / "train/_annotations.coco.json", lambda contents: contents["annotations"][0].update({flag: 1})
        )
    dataset = open_dataset(str(tmp_path))
    for detected_slice in (slice(None), slice(1, 2)):
        assert score_ground_truth(dataset, tmp_path, detected_slice)["AP"] == pytest.approx(100)
    mapper = DetrDatasetMapper(load_config("dino_tiny", ["INPUT.CROP.ENABLED", False]), True)
    assert len(mapper(dataset[0])["instances"]) == trained_count


@pytest.mark.parametrize("write_split", exports.WRITERS)
def test_reader_deduplicates_objects(write_split, tmp_path):
    write_split(tmp_path, "train", {"d.jpg": TWO_OBJECTS["d.jpg"] * 2, "e.jpg": SINGLE_OBJECT})
    assert_annotations_equal(open_dataset(str(tmp_path)), TWO_OBJECTS | {"e.jpg": SINGLE_OBJECT})


@pytest.mark.parametrize("columns", ["0.87", "0.87 1", "0.87 12", "12"])
def test_yolo_confidence_and_track_id_are_skipped(columns, tmp_path):
    exports.write_yolo(tmp_path, "train", {"d.jpg": SINGLE_OBJECT})
    (tmp_path / "train/labels/d.txt").write_text(f"2 0.4 0.375 0.2 0.125 {columns}")
    assert_annotations_equal(open_dataset(str(tmp_path)), {"d.jpg": SINGLE_OBJECT})


def test_yolo_reader_parses_triangle_as_polygon(tmp_path):
    exports.write_yolo(tmp_path, "train", {"d.jpg": []})
    (tmp_path / "train/labels/d.txt").write_text("2 0 0 0.5 0 0.5 1\n1 0 0 0.1 0 0.1 0.1 0 0.1")
    assert_annotations_equal(open_dataset(str(tmp_path)), {"d.jpg": [("wasp", 0, 0, 100, 160), ("no", 0, 0, 20, 16)]})


def test_label_studio_reader_uses_ids_from_notes_json(tmp_path):
    root = tmp_path / "in/here/export"
    exports.write_yolo(root, "", VAL_ANNOTATIONS)
    (root / "data.yaml").unlink()
    (root / "classes.txt").write_text("\n".join(reversed(exports.CLASSES)), "utf-8")
    categories = [{"id": index, "name": name} for index, name in enumerate(exports.CLASSES)]
    (root / "notes.json").write_text(json.dumps({"categories": categories}))
    assert_annotations_equal(open_dataset(str(root)), VAL_ANNOTATIONS)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"data.yaml": "train: [images/a.jpg, images/b.jpg]\nval: [images/c.jpg]\nnc: 3"}, None),
        ({"data.yaml": "train: x.txt\nval: y.txt\ntrain_old: y.txt\nnc: 3"}, None),
        ({"obj.names": "a\nb\nc", "obj.data": "train = data/x.txt\nvalid = data/y.txt"}, None),
        ({"obj.names": "a\nb\nc", "train.txt": "images/a.jpg\nimages/b.jpg", "valid.txt": "images/c.jpg"}, None),
        ({"data.yaml": "train: images\nval: empty\nnc: 3"}, {"train": ["a", "b", "c"]}),
    ],
)
def test_yolo_reader_supports_split_lists(files, expected, tmp_path):
    exports.write_yolo(tmp_path, "", dict.fromkeys(["a.jpg", "b.jpg", "c.jpg"], SINGLE_OBJECT))
    (tmp_path / "data.yaml").unlink()
    (tmp_path / "empty").mkdir()
    for name, text in ({"x.txt": "images/a.jpg\nimages/b.jpg", "y.txt": "images/c.jpg"} | files).items():
        (tmp_path / name).write_text(text)
    assert list_stems_by_split(tmp_path) == (expected or {"train": ["a", "b"], "val": ["c"]})


def test_yolo_reader_rejects_mapping_as_split_path(tmp_path):
    (tmp_path / "data.yaml").write_text("train: a\nval: {images: b}\nnames: [cell]")
    with pytest.raises(UserError, match="data.yaml': 'val' must be a path"):
        open_dataset(str(tmp_path))


@pytest.mark.parametrize("directory", ["ImageSets", "ImageSets/Main", ""])
def test_voc_reader_supports_split_lists(directory, tmp_path):
    exports.write_pascal_voc(tmp_path, "train", dict.fromkeys(["a.jpg", "b.jpg", "c.jpg"], SINGLE_OBJECT))
    (tmp_path / "ImageSets/Main/train.txt").unlink()
    for name, text in {"train": "a\nJPEGImages/b.jpg", "val": "c", "trainval": "a\nb\nc"}.items():
        (tmp_path / directory / f"{name}.txt").write_text(text)
    assert list_stems_by_split(tmp_path) == {"train": ["a", "b"], "val": ["c"]}


def test_voc_with_namespace_equals_registered_voc(tmp_path):
    exports.write_pascal_voc(tmp_path, "valid", VAL_ANNOTATIONS)
    edit_text(tmp_path / "Annotations/d.xml", "<annotation>", '<annotation xmlns="urn:example">')
    register_pascal_voc(name := "registered_voc", str(tmp_path), "val", 2007, ["no", "wasp"])
    for source in (name, str(tmp_path)):
        assert_annotations_equal(open_dataset(source), VAL_ANNOTATIONS)
    DatasetCatalog.remove(name)
    MetadataCatalog.remove(name)


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        (["beaker", "test_tube"], {"all": 2}),
        (["train_station", "test_tube"], {"all": 2}),
        (["bus", "train"], {"all": 2}),
        (["site", "site/2026/05/17/night"], {"all": 2}),
        (["cats_train", "cats_val"], {"train": 1, "val": 1}),
        (["train", "val_final"], {"train": 1, "val": 1}),
        (["training_set", "val2017"], {"train": 1, "val": 1}),
    ],
)
def test_split_detection_includes_all_directories(directories, expected, tmp_path):
    for index, directory in enumerate(directories):
        exports.write_labelme(tmp_path, directory, {f"{index}.jpg": SINGLE_OBJECT})
    (tmp_path / directories[0] / "cycle").symlink_to(tmp_path)
    assert {name: len(stems) for name, stems in list_stems_by_split(tmp_path).items()} == expected


def test_labelme_reader_handles_reserved_names_null_groups_and_embedded_image(tmp_path):
    objects_by_image = {"d.json": [("images", 5, 5, 9, 9), ("categories", 20, 20, 9, 9), ("images", 50, 50, 9, 9)]}
    exports.write_labelme(tmp_path, "", {"d.png": objects_by_image["d.json"]})
    pixels, data = read_image(tmp_path / "d.png")[0], base64.b64encode((tmp_path / "d.png").read_bytes()).decode()
    (tmp_path / "d.png").unlink()
    edit_json(
        tmp_path / "d.json",
        lambda contents: contents.update(
            imageData=data, shapes=[shape | {"group_id": "null"} for shape in contents["shapes"]]
        ),
    )
    assert_annotations_equal(dataset := open_dataset(str(tmp_path)), objects_by_image)
    assert np.array_equal(read_image(dataset.files[0])[0], pixels)


@pytest.mark.parametrize(
    ("write_split", "name"),
    [
        (exports.write_roboflow_coco, "train/_annotations.coco.json"),
        (exports.write_pascal_voc, "ImageSets/Main/train.txt"),
    ],
)
def test_empty_annotation_file_error_names_file(write_split, name, tmp_path):
    for split in ("train", "valid"):
        write_split(tmp_path, split, {f"{split}.jpg": SINGLE_OBJECT})
    (tmp_path / name).write_bytes(b"")
    with pytest.raises(UserError, match=name):
        open_dataset(str(tmp_path))


def test_check_data_reports_unused_and_corrupt_files(tmp_path, capsys):
    root, arguments = tmp_path / "data", ["check-data", str(tmp_path / "data"), "--output", str(tmp_path / "sheets")]
    exports.write_labelme(root, "", {"a.png": [("cat", 5, 5, 9, 9)], "b.png": [("Cat", 5, 5, 9, 9)], "c.png": []})
    (root / "c.json").unlink()
    for _ in range(2):
        main(arguments)
    output = capsys.readouterr()
    assert f"1 file(s) in {root}/: c.png" in output.out and "['cat', 'Cat']" in output.err
    assert len(list((tmp_path / "sheets").iterdir())) == 2
    os.truncate(root / "b.png", 100)
    with pytest.raises(SystemExit, match="1 image.* cannot be decoded"):
        main(arguments)
    assert "b.png" in capsys.readouterr().out
