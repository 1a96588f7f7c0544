"""Writes nuScenes' results file, and scores it."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.evaluation import DatasetEvaluator
from detectron2.utils import comm

from ...data.dataset import DetectionDataset
from ...data.multi_view import geometry
from ...data.multi_view.nuscenes import MultiViewDataset
from ...data.multi_view.scoring import Objects, infer_attribute, rank_outcomes, score_detections
from ..report.analysis import find_best_threshold

logger = logging.getLogger(__name__)

_MAX_DETECTIONS = 500
_META = {"use_camera": True, "use_lidar": False, "use_radar": False, "use_map": False, "use_external": False}


class NuScenesEvaluator(DatasetEvaluator):
    def __init__(self, dataset: DetectionDataset, output_dir: Path, metrics: Sequence[str] = ("box3d",)) -> None:
        assert isinstance(dataset, MultiViewDataset)
        self.dataset, self.output_dir = dataset, output_dir

    def reset(self) -> None:
        self.predictions: dict[str, list[np.ndarray]] = {}

    def process(self, inputs: list[dict[str, Any]], outputs: list[dict[str, Any]]) -> None:
        for record, output in zip(inputs, outputs, strict=True):
            instances = output["instances"][:_MAX_DETECTIONS].to("cpu")
            columns = instances.pred_classes, instances.pred_boxes3d.double(), instances.scores.double()
            self.predictions[record["image_id"]] = [column.numpy() for column in columns]

    def evaluate(self) -> dict[str, Any]:
        predictions = {token: columns for part in comm.gather(self.predictions) for token, columns in part.items()}
        if not comm.is_main_process():
            return {}
        self.output_dir.mkdir(parents=True, exist_ok=True)
        samples = []
        with (path := self.output_dir / "results_nusc.json").open("w") as file:  # streamed: it has millions of rows
            file.write(f'{{"meta": {json.dumps(_META)}, "results": {{')
            for index, token in enumerate(self.dataset.image_ids):
                objects, rows = self._convert_to_global(index, *predictions[token])
                file.write(f"{',' * bool(index)}\n{json.dumps(token)}: {json.dumps(rows)}")
                samples.append(objects)
            file.write("\n}}\n")
        logger.info(f"Saved the detections to {path}")
        if not len(self.dataset.labels):
            return {}
        detections = Objects(*map(np.concatenate, zip(*samples, strict=True)))
        self.best_threshold_and_f1 = find_best_threshold(*rank_outcomes(detections, self.dataset))
        return {"box3d": score_detections(detections, self.dataset)}

    def _convert_to_global(
        self, index: int, labels: np.ndarray, boxes: np.ndarray, scores: np.ndarray
    ) -> tuple[Objects, list[dict[str, Any]]]:
        """Returns one sample's detections in the global frame, both for scoring and as rows of the results file."""
        pose, class_names = self.dataset.lidar_to_global[index], self.dataset.class_names
        rotations = geometry.convert_to_quaternions(pose[:3, :3] @ geometry.build_yaw_rotations(boxes[:, 6]))
        boxes = geometry.transform_boxes(pose, boxes)
        columns = (column.tolist() for column in (labels, boxes, rotations, scores, np.hypot(*boxes[:, 7:].T)))
        rows = [
            dict(sample_token=self.dataset.image_ids[index], translation=box[:3], size=box[3:6], rotation=rotation)
            | dict(velocity=box[7:], detection_name=class_names[label], detection_score=score)
            | dict(attribute_name=infer_attribute(class_names[label], speed))
            for label, box, rotation, score, speed in zip(*columns, strict=True)
        ]
        attributes = np.array([row["attribute_name"] for row in rows], np.dtypes.StringDType())
        return Objects(np.full(len(rows), index), labels, boxes, attributes, scores), rows
