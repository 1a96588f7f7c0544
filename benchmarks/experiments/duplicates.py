"""Scores a run's saved detections after NMS, which shows how much AP its duplicate detections cost."""

import json
import tempfile
from collections import defaultdict
from pathlib import Path

import torch
from detectron2.config import CfgNode
from detectron2.structures import Boxes, Instances
from torchvision.ops import batched_nms, box_convert

from detr2proj.data.catalog import DataSource
from detr2proj.engine.evaluation.coco import DetrEvaluator

_IOU_THRESHOLD = 0.5


def compute_ap_with_nms(cfg: CfgNode) -> float:
    """Returns the box AP of the last evaluation in OUTPUT_DIR, after per-class NMS."""
    dataset = DataSource(cfg.DATASETS.TEST[0], cfg.INPUT.APPLY_EXIF).open_dataset("val", cfg.DATASETS.HOLD_OUT)
    class_indices, rows_by_image = {id_: index for index, id_ in enumerate(dataset.classes)}, defaultdict(list)
    for row in json.loads(Path(cfg.OUTPUT_DIR, "inference", "coco_instances_results.json").read_bytes()):
        rows_by_image[row["image_id"]].append([*row["bbox"], row["score"], class_indices[row["category_id"]]])
    with tempfile.TemporaryDirectory() as directory:
        evaluator = DetrEvaluator(dataset, Path(directory))
        evaluator.reset()
        for image_id, size in zip(dataset.image_ids, dataset.sizes.tolist(), strict=True):
            rows = torch.tensor(rows_by_image[image_id]).view(-1, 6)
            corners, scores, classes = box_convert(rows[:, :4], "xywh", "xyxy"), rows[:, 4], rows[:, 5].long()
            instances = Instances(size, pred_boxes=Boxes(corners), scores=scores, pred_classes=classes)
            kept = instances[batched_nms(corners, scores, classes, _IOU_THRESHOLD)]
            evaluator.process([{"image_id": image_id}], [{"instances": kept}])
        return evaluator.evaluate()["bbox"]["AP"]
