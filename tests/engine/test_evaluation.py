import json

import numpy as np
import pytest
import torch
from detectron2.data import MetadataCatalog
from detectron2.evaluation import COCOEvaluator
from detectron2.structures import Boxes, Instances

from detr2proj import Predictor
from detr2proj.cli import train
from detr2proj.data.dataset import DetectionDataset
from detr2proj.data.synthetic import write_shapes
from detr2proj.engine.evaluation.coco import DetrEvaluator, compute_detection_limit
from detr2proj.engine.evaluation.ground_truth import build_ground_truth
from tests.support.datasets import open_dataset
from tests.support.runs import build_train_arguments


def test_eval_only_writes_report(trained_run, shapes_dataset, tmp_path):
    train(
        build_train_arguments(shapes_dataset, tmp_path, "--eval-only", "MODEL.WEIGHTS", trained_run / "model_final.pth")
    )
    report = json.loads((tmp_path / "inference/report.json").read_text())
    assert list(report["AP_per_class"]) == ["ellipse", "rectangle", "triangle", "star"] and report["APl"] is None
    assert report["parameters"] == sum(p.numel() for p in Predictor(trained_run / "model_final.pth").model.parameters())
    assert all(report[key] > 0 for key in ("latency_ms", "images_per_second", "peak_memory_mb"))
    assert (
        report["learning_curves"]["training loss"]
        and "<h2>Errors</h2>" in (tmp_path / "inference/report.html").read_text()
    )


def test_best_threshold_maximises_f1(shapes_dataset, tmp_path):
    dataset = open_dataset(str(shapes_dataset / "val.json")).select_images(np.arange(3) == 0)
    top_left, size = torch.tensor(dataset.boxes).split(2, 1)
    boxes, labels, object_count = (
        torch.cat([top_left, top_left + size], 1),
        torch.tensor(dataset.labels),
        len(dataset.labels),
    )
    # In score order: a true positive, its duplicate, the other true positives, and a misclassified box.
    order, scores = [0, *range(object_count), 1], torch.tensor([0.9, 0.8, *[0.5] * (object_count - 1), 0.25])
    classes = torch.cat([labels[order[:-1]], (labels[1:2] + 1) % 4])
    instances = Instances((90, 120), pred_boxes=Boxes(boxes[order]), scores=scores, pred_classes=classes)
    evaluator = DetrEvaluator(dataset, tmp_path)
    evaluator.reset()
    evaluator.process([dataset[0]], [{"instances": instances}])
    evaluator.evaluate()
    analysis = evaluator.analyse_errors()
    assert (analysis.threshold, analysis.f1) == (0.5, pytest.approx(2 * object_count / (2 * object_count + 1)))


def generate_dataset(rng, max_object_count):
    counts = rng.integers(max_object_count + 1, size=12)
    counts[:2] = 0, max_object_count
    boxes = np.concatenate([rng.uniform(0, 300, (counts.sum(), 2)), rng.uniform(4, 150, (counts.sum(), 2))], 1)
    return DetectionDataset(
        *("generated", dict(enumerate("abcd")), [""] * 12, list(range(12)), np.full((12, 2), 500)),
        *(np.concatenate([[0], counts.cumsum()]), boxes, rng.integers(3, size=len(boxes))),
        *(
            rng.random(len(boxes)) < 0.1,
            boxes[:, 2:].prod(1),
            np.zeros(len(boxes), int),
            np.zeros((12, 2), int),
            [],
            {},
        ),
    )


def generate_detections(rng, record):
    """Noisy duplicates of the objects, with tied scores and some incorrect classes."""
    objects = [*record["annotations"] * 3, {"bbox": [5, 5, 50, 50], "category_id": 3}]
    boxes = np.array([annotation["bbox"] for annotation in objects]) * rng.normal(1, 0.04, (len(objects), 4))
    classes = [annotation["category_id"] if rng.random() < 0.8 else rng.integers(4) for annotation in objects]
    return Instances(
        (500, 500),
        pred_boxes=Boxes(torch.tensor(np.concatenate([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], 1))),
        scores=torch.tensor(rng.random(len(objects)).round(1)),
        pred_classes=torch.tensor(classes),
    )


@pytest.mark.filterwarnings("error:hotcoco")
@pytest.mark.parametrize(("seed", "max_object_count"), [(0, 5), (1, 90), (2, 160)])
def test_scores_equal_pycocotools(seed, max_object_count, tmp_path):
    rng = np.random.default_rng(seed)
    dataset = generate_dataset(rng, max_object_count)
    evaluator, name = DetrEvaluator(dataset, tmp_path), str(tmp_path / "ground_truth.json")
    (tmp_path / "ground_truth.json").write_text(json.dumps(build_ground_truth(evaluator.dataset)))
    MetadataCatalog.get(name).set(json_file=name, thing_classes=dataset.class_names)
    reference = COCOEvaluator(name, use_fast_impl=False, max_dets_per_image=compute_detection_limit(dataset))
    records = [dataset[index] for index in range(len(dataset))]
    outputs, scores = [{"instances": generate_detections(rng, record)} for record in records], []
    for current_evaluator in (evaluator, reference):
        current_evaluator.reset()
        current_evaluator.process(records, outputs)
        scores.append(current_evaluator.evaluate()["bbox"])
    assert 5 < scores[1]["AP"] < 95 and scores[0] == pytest.approx(scores[1], abs=1e-9, nan_ok=True)


def test_batching_equal_sizes_preserves_detections(shapes_dataset, trained_run, tmp_path):
    records = []
    for seed, size in enumerate([(90, 120), (120, 90)]):
        write_shapes(tmp_path / f"part{seed}.json", count=3, seed=seed, size=size)
        records.append(json.loads((tmp_path / f"part{seed}.json").read_text()))
    records[0]["images"] += [image | {"id": -image["id"]} for image in records[1]["images"]]
    (tmp_path / "mixed.json").write_text(json.dumps(records[0]))
    results = []
    for batch_size in (1, 2):
        opts = ["MODEL.WEIGHTS", trained_run / "model_final.pth", "TEST.IMS_PER_BATCH", batch_size]
        output_directory = tmp_path / f"batch{batch_size}"
        train(
            build_train_arguments(
                shapes_dataset, output_directory, "--eval-only", "--val-data", tmp_path / "mixed.json", *opts
            )
        )
        results.append(json.loads((output_directory / "inference/coco_instances_results.json").read_text()))
    assert "inference on 4 batches" in (output_directory / "log.txt").read_text()
    assert [detection["image_id"] for detection in results[0]] == [detection["image_id"] for detection in results[1]]
    assert [detection["score"] for detection in results[0]] == pytest.approx(
        [detection["score"] for detection in results[1]], abs=1e-6
    )
