"""Computes panoptic quality with hotcoco. Detectron2's evaluator requires panopticapi, which has no release."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import hotcoco
from detectron2.evaluation import DatasetEvaluator
from detectron2.utils import comm
from hotcoco.panoptic import METRIC_NAMES, PanopticEval

from ...data.dataset import DetectionDataset
from ...data.masks import encode_bitmap
from .ground_truth import build_ground_truth, index_images


class PanopticEvaluator(DatasetEvaluator):
    """Reports Detectron2's `panoptic_seg` metrics, and writes each predicted segment as an RLE."""

    def __init__(self, dataset: DetectionDataset, output_dir: Path, metrics: Sequence[str] = ()) -> None:
        self.dataset, self.output_dir = dataset, output_dir

    def reset(self) -> None:
        self._segments: list[dict[str, Any]] = []

    def process(self, inputs: list[dict[str, Any]], outputs: list[dict[str, Any]]) -> None:
        for record, output in zip(inputs, outputs, strict=True):
            ids, segments = output["panoptic_seg"][0].cpu().numpy(), output["panoptic_seg"][1]
            for segment in segments:
                labels = {"image_id": record["image_id"], "category_id": segment["category_id"]}
                self._segments.append(labels | {"segmentation": encode_bitmap(ids == segment["id"])})

    def evaluate(self) -> dict[str, Any]:
        gathered = comm.gather(self._segments)
        if not comm.is_main_process():
            return {}
        index_by_image_id, category_ids = index_images(self.dataset), list(self.dataset.classes)
        segments = sorted(
            (row for rows in gathered for row in rows), key=lambda row: index_by_image_id[row["image_id"]]
        )
        self.output_dir.mkdir(parents=True, exist_ok=True)
        results = [row | {"category_id": category_ids[row["category_id"]]} for row in segments]
        (self.output_dir / "coco_panoptic_results.json").write_text(json.dumps(results))

        ground_truth = build_ground_truth(self.dataset, panoptic=True)
        annotations = [
            row | {"id": id_, "image_id": index_by_image_id[row["image_id"]]} for id_, row in enumerate(segments, 1)
        ]
        evaluation = PanopticEval(hotcoco.COCO(ground_truth), hotcoco.COCO(ground_truth | {"annotations": annotations}))
        evaluation.evaluate()
        # hotcoco returns -1 for a group (things or stuff) without classes.
        scores = [math.nan if value < 0 else 100 * value for value in evaluation.stats]
        return {"panoptic_seg": dict(zip(METRIC_NAMES, scores, strict=True))}
