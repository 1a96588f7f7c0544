"""Detectron2's COCOEvaluator for any `DetectionDataset`."""

import json
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import hotcoco
import numpy as np
from detectron2.data import MetadataCatalog
from detectron2.evaluation import COCOEvaluator
from detectron2.structures import Instances

from ...data.dataset import DetectionDataset
from ...data.masks import encode_bitmap
from ..report.analysis import Analysis
from ..report.matching import find_scored_objects, match_detections
from .ground_truth import build_ground_truth, index_images

COCO_MAX_DETECTIONS = 100


def compute_detection_limit(dataset: DetectionDataset) -> int:
    """Returns COCO's detection limit per image, or twice the largest object count if that count exceeds it."""
    return COCO_MAX_DETECTIONS if dataset.max_object_count <= COCO_MAX_DETECTIONS else 2 * dataset.max_object_count


class DetrEvaluator(COCOEvaluator):
    """Evaluates with the integer ids that pycocotools requires, and writes results with the data set's original ids.

    The ground truth is rebuilt for each evaluator, so a stale cache from an earlier run is never used.
    Matching and accumulation use hotcoco instead of Detectron2's compiled extension.
    """

    def __init__(self, dataset: DetectionDataset, output_dir: Path, metrics: Sequence[str] = ("bbox",)) -> None:
        """Builds the ground truth. `metrics` is `Task.metrics`; if it includes `panoptic_seg`, stuff is excluded."""
        self.dataset, self.output_dir = dataset.drop_stuff() if "panoptic_seg" in metrics else dataset, output_dir
        self.iou_types = [iou_type for iou_type in ("bbox", "segm") if iou_type in metrics]
        self.index_by_image_id = index_images(dataset)
        self.image_ids = list(self.index_by_image_id)
        with tempfile.TemporaryDirectory() as directory:
            name = str(Path(directory, "ground_truth.json"))
            Path(name).write_text(json.dumps(build_ground_truth(self.dataset)))
            self.ground_truth = hotcoco.COCO(name)
            MetadataCatalog.get(name).set(json_file=name, thing_classes=dataset.class_names)
            super().__init__(name, max_dets_per_image=compute_detection_limit(dataset))
            MetadataCatalog.remove(name)

    def process(self, inputs: list[dict[str, Any]], outputs: list[dict[str, Any]]) -> None:
        for record, output in zip(inputs, outputs, strict=True):
            fields = dict(output["instances"].get_fields())
            masks = fields.pop("pred_masks", None)  # encoded below, several times faster than by Detectron2
            fields["pred_boxes"] = fields["pred_boxes"].clone()
            fields["pred_boxes"].clip(output["instances"].image_size)  # as `Predictor` does
            instances = Instances(output["instances"].image_size, **fields)
            super().process([{"image_id": self.index_by_image_id[record["image_id"]]}], [{"instances": instances}])
            if masks is not None:
                for detection, bitmap in zip(self._predictions[-1]["instances"], masks.cpu().numpy(), strict=True):
                    detection["segmentation"] = encode_bitmap(bitmap)

    def _eval_predictions(self, predictions: list[dict[str, Any]], img_ids: Any = None) -> None:
        category_ids = list(self.dataset.classes)
        results = [
            detection
            | {"image_id": self.image_ids[detection["image_id"]], "category_id": category_ids[detection["category_id"]]}
            for prediction in sorted(predictions, key=lambda prediction: prediction["image_id"])
            for detection in prediction["instances"]
        ]
        self.output_dir.mkdir(parents=True, exist_ok=True)
        (self.output_dir / "coco_instances_results.json").write_text(json.dumps(results))
        for iou_type in self.iou_types:
            cocoeval = self._run_cocoeval(predictions, iou_type)
            self._results[iou_type] = self._derive_coco_results(cocoeval, iou_type, self.dataset.class_names)
        self._per_image = predictions

    def _run_cocoeval(self, predictions: list[dict[str, Any]], iou_type: str) -> hotcoco.COCOeval | None:
        keys = (
            "image_id",
            "category_id",
            "score",
            "bbox" if iou_type == "bbox" else "segmentation",
        )  # the geometry key determines each detection's area
        detections = [{key: row[key] for key in keys} for prediction in predictions for row in prediction["instances"]]
        if not detections:
            return None
        cocoeval = hotcoco.COCOeval(self.ground_truth, self.ground_truth.load_res(detections), iou_type)
        cocoeval.params.max_dets = self._max_dets_per_image
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "hotcoco: max_dets differ")  # crowded data sets raise the limit
            cocoeval.run()
        return cocoeval

    def analyse_errors(self) -> Analysis | None:
        """After `evaluate`, returns the analysis of the boxes, or None if the data set has no scored object."""
        if not find_scored_objects(self.dataset).any():
            return None
        rows_by_image = {
            self.image_ids[prediction["image_id"]]: [
                [*row["bbox"], row["score"], row["category_id"]] for row in prediction["instances"]
            ]
            for prediction in self._per_image
        }
        detections = [np.reshape(rows_by_image.get(id_, ()), (-1, 6)) for id_ in self.dataset.image_ids]
        return Analysis(self.dataset, match_detections(self.dataset, detections))
