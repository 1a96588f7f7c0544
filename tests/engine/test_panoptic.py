"""Mask AP and PQ."""

import json

import numpy as np
import pytest
import torch
from detectron2.structures import BitMasks, Instances
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from detr2proj import load_config
from detr2proj.data.masks import encode_masks
from detr2proj.engine.evaluation.coco import DetrEvaluator
from detr2proj.engine.evaluation.ground_truth import build_ground_truth
from detr2proj.engine.evaluation.panoptic import PanopticEvaluator
from detr2proj.engine.run_spec import resolve_run
from tests.support.datasets import open_dataset
from tests.support.panoptic import create_segment_masks, write_panoptic_dataset


def score_shifted_ground_truth(evaluator, dataset, shift):
    evaluator.reset()
    for record in (dataset[index] for index in range(len(dataset))):
        masks = torch.from_numpy(coco_mask.decode(encode_masks(record))).permute(2, 0, 1).bool().roll(shift, 2)
        classes = [annotation["category_id"] for annotation in record["annotations"]]
        instances = Instances(masks.shape[1:], pred_masks=masks, pred_classes=torch.tensor(classes))
        instances.pred_boxes, instances.scores = BitMasks(masks).get_bounding_boxes(), torch.rand(len(masks))
        ids = (masks * torch.arange(1, len(masks) + 1)[:, None, None]).amax(0)
        segments = [{"id": id_, "category_id": label} for id_, label in enumerate(classes, 1)]
        evaluator.process([record], [{"instances": instances, "panoptic_seg": (ids, segments)}])
    return evaluator.evaluate()


def test_pq_equals_mean_iou_of_matched_segments(tmp_path):
    dataset = open_dataset(write_panoptic_dataset(tmp_path / "panoptic.json", [0, 1]), with_masks=True)
    evaluator = PanopticEvaluator(dataset, tmp_path)
    assert score_shifted_ground_truth(evaluator, dataset, 0)["panoptic_seg"]["PQ"] == 100
    ious = {
        name: 100 * (mask & np.roll(mask, 3, 1)).sum() / (mask | np.roll(mask, 3, 1)).sum()
        for name, mask in create_segment_masks(0).items()
    }
    scores = score_shifted_ground_truth(evaluator, dataset, 3)["panoptic_seg"]
    assert [scores[name] for name in ("PQ", "PQ_th", "RQ")] == pytest.approx(
        [np.mean([*ious.values()]), ious["disc"], 100]
    )
    assert {row["category_id"] for row in json.loads((tmp_path / "coco_panoptic_results.json").read_text())} == {
        1,
        7,
        95,
    }
    evaluator.reset()
    assert evaluator.evaluate()["panoptic_seg"]["PQ"] == 0


def test_mask_ap_equals_pycocotools_on_written_results(shapes_dataset, tmp_path):
    dataset = open_dataset(shapes_dataset / "train.json", with_masks=True)
    evaluator = DetrEvaluator(dataset, tmp_path, ("segm", "bbox"))
    assert score_shifted_ground_truth(evaluator, dataset, 0)["segm"]["AP"] == pytest.approx(100)
    scores = score_shifted_ground_truth(evaluator, dataset, 1)["segm"]
    ground_truth = COCO(shapes_dataset / "train.json")
    reference = COCOeval(ground_truth, ground_truth.loadRes(str(tmp_path / "coco_instances_results.json")), "segm")
    for stage in (reference.evaluate, reference.accumulate, reference.summarize):
        stage()
    assert 20 < scores["AP"] < 90 and [scores["AP"], scores["AP75"]] == pytest.approx(100 * reference.stats[[0, 2]])


def test_stuff_classes_key_merges_overlapping_ground_truth(shapes_dataset):
    opts = ["MODEL.DETR.STUFF_CLASSES", ["star", "ellipse"], "MODEL.WEIGHTS", ""]
    cfg = load_config("mask_dino_r50", opts)
    cfg.DATASETS.TRAIN = cfg.DATASETS.TEST = (str(shapes_dataset / "train.json"),)
    (dataset,) = resolve_run(cfg, training=True).validation_datasets.values()
    segments = build_ground_truth(dataset, panoptic=True)["annotations"]
    assert set(dataset.drop_stuff().labels) == {1, 2} and len(segments) < len(dataset.labels)
    for index in range(len(dataset)):
        image_segments = [segment for segment in segments if segment["image_id"] == index]
        labels = [segment["category_id"] for segment in image_segments]
        assert labels.count(0) <= 1 and labels.count(3) <= 1
        union_area = coco_mask.area(coco_mask.merge(encode_masks(dataset[index])))
        assert sum(segment["area"] for segment in image_segments) == union_area
