"""Generated nuScenes tables with the special cases of the metric, and noisy detections for them."""

import json

import numpy as np
import torch
from detectron2.structures import Instances

from detr2proj.data.multi_view.synthetic import VERSION, write_scenes
from detr2proj.engine.evaluation.nuscenes import NuScenesEvaluator


def edit_table(root, name, edit):
    path = root / VERSION / f"{name}.json"
    rows = json.loads(path.read_bytes())
    edit(rows)
    path.write_text(json.dumps(rows))


def write_metric_scenes(root, seed):
    """Adds bicycle racks, and objects that are out of range or lack points, attributes or a velocity."""
    write_scenes(root, train_count=1, val_count=8, seed=seed, frame_count=3)
    rack = "static_object.bicycle_rack"
    edit_table(root, "category", lambda rows: rows.append({"token": rack, "name": rack}))
    edit_table(root, "instance", lambda rows: rows.append({"token": rack, "category_token": rack}))

    def edit_annotations(rows):
        for row in rows[::7]:
            row["translation"][0] += 30
        for row in rows[::11]:
            row["num_lidar_pts"] = 0
        for row in rows[::5]:
            row["attribute_tokens"] = []
        for row in rows[::6]:
            row["prev"] = row["next"] = ""
        racks = {"instance_token": rack, "size": [3.0, 9.0, 4.0], "prev": "", "next": ""}
        rows += [row | racks | {"token": f"rack-{index}"} for index, row in enumerate(rows[::4])]

    edit_table(root, "sample_annotation", edit_annotations)
    return root


def evaluate_noisy_detections(dataset, output_directory, noise, seed=0):
    """Evaluates three perturbed copies of each object, with tied scores and some wrong classes; or one exact copy."""
    rng, evaluator = np.random.default_rng(seed), NuScenesEvaluator(dataset, output_directory)
    evaluator.reset()
    for record in (dataset[index] for index in range(len(dataset))):
        boxes, labels = (np.repeat(record[key], 3 if noise else 1, 0) for key in ("boxes3d", "labels"))
        boxes = boxes + noise * rng.normal(size=boxes.shape) * [0.9, 0.9, 0.3, 0.1, 0.1, 0.1, 0.6, 0.4, 0.4]
        labels = np.where(rng.random(len(labels)) < 0.2 * noise, rng.integers(9, size=len(labels)), labels)
        columns = dict(pred_boxes3d=boxes, pred_classes=labels, scores=rng.uniform(0.05, 1, len(labels)).round(2))
        instances = Instances((1, 1), **{name: torch.from_numpy(column) for name, column in columns.items()})
        evaluator.process([record], [{"instances": instances}])
    return evaluator.evaluate()["box3d"]
