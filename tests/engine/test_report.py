"""Checks every count of the report on constructed detections."""

import json
import re
from html import escape

import numpy as np
import pytest
import torch
from detectron2.structures import Boxes, Instances
from PIL import Image

from detr2proj import load_config
from detr2proj.engine.evaluation.coco import DetrEvaluator
from detr2proj.engine.report.matching import Outcome, match_detections
from detr2proj.engine.report.writer import write_report
from tests.support.datasets import open_dataset

CAT, DOG = "<script>alert(1)</script>", 'dog & "friend"'
# Per image: (label, left edge, is a crowd). Every box is 20x20, in one row.
OBJECTS = [[(0, 0, 0), (0, 30, 0), (1, 60, 0), (1, 90, 0), (1, 120, 0)], [(0, 0, 0), (0, 60, 1)], []]
DETECTIONS = [
    [
        (0, 0, 0.95),  # correct
        (0, 1, 0.90),  # duplicate
        (1, 30, 0.85),  # class: a cat as a dog
        (1, 70, 0.80),  # location: an IoU of 1/3
        (1, 120, 0.60),  # correct; the dog at 90 is missed
        (0, 170, 0.10),  # background, below the threshold
    ],
    [(0, 0, 0.70), (0, 60, 0.99)],  # correct, and ignored
    [(0, 0, 0.75)],  # background
]


@pytest.fixture(scope="module")
def report_directory(tmp_path_factory):
    directory, names = tmp_path_factory.mktemp("report"), ["<b>0.png", "1.png", "2.png"]
    for index, name in enumerate(names):
        Image.new("RGB", (200, 20), (index, 0, 0)).save(directory / name)
    rows = [(index, *row) for index, objects in enumerate(OBJECTS) for row in objects]
    labels = dict(
        images=[dict(id=index, file_name=name, height=20, width=200) for index, name in enumerate(names)],
        annotations=[
            dict(id=id_, image_id=image, category_id=label, bbox=[x, 0, 20, 20], iscrowd=crowd)
            for id_, (image, label, x, crowd) in enumerate(rows)
        ],
        categories=[dict(id=0, name=CAT), dict(id=1, name=DOG)],
    )
    (directory / "labels.json").write_text(json.dumps(labels))
    evaluator = DetrEvaluator(dataset := open_dataset(str(directory / "labels.json")), directory)
    evaluator.reset()
    for index, detections in enumerate(DETECTIONS):
        classes, x, scores = torch.tensor(detections, dtype=torch.float64).T
        boxes = Boxes(torch.stack([x, 0 * x, x + 20, 0 * x + 20], 1))
        evaluator.process(
            [dataset[index]],
            [{"instances": Instances((20, 200), pred_boxes=boxes, scores=scores, pred_classes=classes.long())}],
        )
    context = dict(
        weights="<i>.pth", data="<u>", images=3, training_images=0, learning_curves={"training loss": [(1, 2.0)]}
    )
    cfg = load_config({}, ["MODEL.DETR.CLASS_NAMES", [CAT, DOG]])
    write_report(directory, cfg, evaluator.evaluate(), evaluator.analyse_errors(), context)
    return directory


def test_report_counts_equal_the_constructed_outcomes(report_directory):
    report = json.loads((report_directory / "report.json").read_text())
    assert (report["best_threshold"], report["best_f1"]) == (0.6, pytest.approx(2 * 3 / (7 + 6)))
    curves = [report["classes"][name].pop("precision_curve") for name in (CAT, DOG)]
    assert report["classes"] == {
        CAT: dict(objects=3, detections=4, correct=2, precision=2 / 4, recall=2 / 3, best_threshold=0.7, best_f1=4 / 7),
        DOG: dict(objects=3, detections=3, correct=1, precision=1 / 3, recall=1 / 3, best_threshold=0.6, best_f1=2 / 6),
    }
    assert curves == [[1] * 34 + [0.5] * 33 + [0] * 34, [0.3333] * 34 + [0] * 67]
    assert 100 * np.mean(curves) == pytest.approx(report["AP50"], abs=0.01)
    confusions = {(cell["actual"], cell["predicted"]): cell["count"] for cell in report["confusions"]}
    assert confusions == {(CAT, CAT): 2, (CAT, DOG): 1, (DOG, DOG): 1, (DOG, None): 2, (None, CAT): 2, (None, DOG): 1}
    assert [
        (row["file"][-5:], row["false_detections"], row["objects_not_found"]) for row in report["worst_images"]
    ] == [("0.png", 3, 3), ("2.png", 1, 0)]

    # Each value is the sum of both classes' precisions at the 101 recalls, after fixing one kind of error.
    cat_sum, dog_sum = 34 + 33 / 2, 34 / 3
    fixed_sums = {
        "class": 34 + 33 * 2 / 3 + 34 * 3 / 5 + 34 / 2,
        "location": cat_sum + 67 * 2 / 3,
        "duplicate": 34 + 33 * 2 / 3 + dog_sum,
        "background": 34 + 33 * 2 / 3 + dog_sum,
        "missed": cat_sum + 51 / 3,
    }
    assert report["errors"] == {
        kind: {"count": 1, "AP50_cost": pytest.approx(100 * (total - cat_sum - dog_sum) / 202)}
        for kind, total in fixed_sums.items()
    }


def test_detections_of_classes_without_objects_count_only_as_confusions(report_directory):
    dataset = open_dataset(str(report_directory / "labels.json")).remap_classes([CAT, DOG, "car"])
    detections = [np.array([[0, 0, 20, 20, 0.9, 2], [170, 0, 20, 20, 0.8, 2]]), *[np.empty((0, 6))] * 2]
    assert match_detections(dataset, detections).outcomes.tolist() == [Outcome.CLASS, Outcome.IGNORED]


def test_page_is_self_contained_and_names_stay_text(report_directory):
    page = (report_directory / "report.html").read_text()
    assert not re.search("<script|<b>0.png|<i>|<u>|https?:|src=", page)
    assert all(escape(text) in page for text in (CAT, DOG, "<b>0.png", "<i>.pth"))
    assert page.count("data:image/jpeg") == 2
    assert [page.count(f'<g class="{style}">') for style in ("correct", "false", "unmatched")] == [4, 4, 3]
