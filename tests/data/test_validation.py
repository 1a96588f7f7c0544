import json

import numpy as np
import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import BoxMode

from detr2proj import UserError
from tests.support.datasets import open_dataset, score_ground_truth


@pytest.fixture
def edited_dataset_factory(shapes_dataset, tmp_path):
    """A function that opens the validation set after applying `modify` to its JSON contents."""

    def open_edited_dataset(modify):
        contents = json.loads((shapes_dataset / "val.json").read_text())
        modify(contents)
        (tmp_path / "images").symlink_to(shapes_dataset / "images")
        (tmp_path / "edited.json").write_text(json.dumps(contents), encoding="utf-8-sig")
        return open_dataset(str(tmp_path / "edited.json"))

    return open_edited_dataset


def build_box_modifier(convert_box):
    return lambda contents: [
        annotation.update(bbox=convert_box(*annotation["bbox"])) for annotation in contents["annotations"]
    ]


def test_recoverable_annotation_errors_keep_ap_100(edited_dataset_factory, tmp_path):
    def modify_contents(contents):
        del contents["info"]
        for image in contents["images"]:
            image["id"] = f"image {image['id']}"
        for category in contents["categories"]:
            category["id"] = 40 - 10 * category["id"]
        for index, annotation in enumerate(contents["annotations"]):
            del annotation["area"], annotation["iscrowd"]
            annotation.update(id=index, image_id=f"image {annotation['image_id']}", segmentation=[[1, 2]])
            annotation.update(
                category_id=40 - 10 * annotation["category_id"], bbox=[str(x) for x in annotation["bbox"]]
            )
        contents["categories"][0]["id"] = "round"
        for annotation in contents["annotations"]:
            annotation["category_id"] = "round" if annotation["category_id"] == 30 else annotation["category_id"]
        contents["images"][0]["file_name"] = r"C:\Users\me\images\VAL_0001.JPG"
        contents["annotations"][0]["bbox"], contents["annotations"][1]["bbox"] = [5, 5, 0, 0], [-3, 70, 20, 24]

    dataset = edited_dataset_factory(modify_contents)
    assert dataset.boxes[0].tolist() == [0, 70, 17, 20]
    assert dataset.notes == {
        "image paths corrected (Windows, moved, or in another letter case)": 1,
        "image ids that are strings": 3,
        "annotations without area or iscrowd": len(dataset.boxes) + 1,
        "annotations with id 0": 1,
        "files without 'info'": 1,
        "boxes clipped to their image": 1,
        "boxes of zero size dropped": 1,
    }
    assert score_ground_truth(dataset, tmp_path)["AP"] == pytest.approx(100)
    results = json.loads((tmp_path / "coco_instances_results.json").read_text())
    assert {detection["image_id"] for detection in results} == {"image 1", "image 2", "image 3"}
    assert {"round", 0} <= {detection["category_id"] for detection in results} <= {"round", 0, 10, 20}


def test_reader_normalises_float_ids_and_class_names(edited_dataset_factory):
    def modify_contents(contents):
        contents["categories"] += [dict(id=10.0, name=" e\u0301 ")]
        contents["categories"][1]["id"] = 2.0

    assert edited_dataset_factory(modify_contents).class_names == ["ellipse", "rectangle", "triangle", "star", "\u00e9"]


def test_reader_clears_iscrowd_on_cvat_masks(edited_dataset_factory):
    def modify_contents(contents):
        contents["annotations"][0].update(iscrowd=1, segmentation={"counts": []}, attributes={"occluded": False})
        contents["annotations"][1].update(iscrowd=1, segmentation={"counts": []})

    assert edited_dataset_factory(modify_contents).crowd[:3].tolist() == [False, True, False]


def test_remap_classes_matches_by_name(shapes_dataset, tmp_path):
    dataset = open_dataset(str(shapes_dataset / "train.json"))
    names = ["star", "absent", "triangle", "rectangle", "ellipse"]
    relabelled = dataset.remap_classes(names)
    assert [names[label] for label in relabelled.labels] == [dataset.class_names[label] for label in dataset.labels]
    results = score_ground_truth(relabelled, tmp_path)
    assert results["AP"] == results["AP-star"] == pytest.approx(100) and np.isnan(results["AP-absent"])
    with pytest.raises(UserError, match="lacks.*star"):
        dataset.remap_classes(names[1:])


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda c: c.pop("categories"), "no list of 'categories'"),
        (
            lambda c: c["images"][1].update(file_name="gone.jpg"),
            r"images\[1\].*: the image 'gone.jpg' is not in",
        ),
        (lambda c: c["images"][1].update(id=1), r"images\[1\].*: an earlier image has the same id"),
        (lambda c: c["annotations"][2].pop("bbox"), r"annotations\[2\].*: missing field 'bbox'"),
        (lambda c: c["annotations"][2].update(bbox=[1, 2, 3]), "four numbers"),
        (lambda c: c["annotations"][2].update(bbox=[1, 2, float("nan"), 4]), "four numbers"),
        (lambda c: c["annotations"][2].update(category_id=9), "no category has"),
        (lambda c: c["annotations"][2].update(id=1), r"annotations\[2\].*the same id"),
        (lambda c: c["categories"][1].update(name="ellipse"), "the same id or name"),
        (lambda c: c["categories"][1].update(name=None), "a class has no name"),
        (lambda c: c["images"][1].update(width=240), "val_0002.jpg' as 240x90, but it is 120x90"),
        (lambda c: c["annotations"][2].update(bbox=[300, 5, 20, 20]), r"annotations\[2\]: this box lies outside"),
        (
            build_box_modifier(lambda x, y, w, h: [x, y, x + w, y + h]),
            r"annotations\[\d+\]: the boxes appear to be in corner format",
        ),
        (build_box_modifier(lambda x, y, w, h: [x / 120, y / 90, w / 120, h / 90]), "appear to be normalised"),
        (build_box_modifier(lambda x, y, w, h: [x, y, w, h + 200]), "far outside their images"),
        (lambda c: c["annotations"][2].update(image_id=9), "no image has"),
    ],
)
def test_validation_error_names_file_and_record(edited_dataset_factory, modify, message):
    with pytest.raises(UserError, match=f"edited.json.*{message}"):
        edited_dataset_factory(modify)


def test_open_dataset_reads_detectron2_catalog(shapes_dataset, tmp_path):
    annotation = dict(bbox=[10, 20, 40, 60], bbox_mode=BoxMode.XYXY_ABS, category_id=1)
    record = dict(file_name=str(shapes_dataset / "images/val_0001.jpg"), height=90, width=120, annotations=[annotation])
    DatasetCatalog.register("registered_here", lambda: [record])
    MetadataCatalog.get("registered_here").thing_classes = ["a", "b"]
    dataset = open_dataset("registered_here")
    assert dataset.boxes.tolist() == [[10, 20, 30, 40]] and dataset.labels.tolist() == [1]
    assert score_ground_truth(dataset, tmp_path)["AP-b"] == pytest.approx(100)
