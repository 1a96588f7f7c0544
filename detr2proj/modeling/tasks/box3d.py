"""3D box detection from several calibrated cameras."""

from dataclasses import dataclass
from typing import Any

import torch
from detectron2.structures import Instances

from ...core.boxes3d import Box3dCoder, decode_boxes, encode_boxes
from ...core.postprocess import Detections
from ...core.structures import Batch
from ...errors import UserError
from .collate import Records, ShapeBuckets, pad_images, pad_targets


@dataclass(frozen=True)
class Box3dTask:
    """A record has "image" [views, 3, height, width] and "lidar_to_image" [views, 4, 4] in float64.

    Its `instances` have `gt_classes` and `gt_boxes3d` [N, 9]; outputs have `pred_boxes3d`. See `core.boxes3d`.
    """

    box_coder: Box3dCoder
    metrics: tuple[str, ...] = ("box3d",)
    needs = frozenset({"reference_3d", "camera_tokens"})
    provides = frozenset({"cameras"})

    def collate_records(self, records: Records, buckets: ShapeBuckets | None = None) -> Batch:
        if "lidar_to_image" not in records[0]:
            raise UserError("MODEL.DETR.TASK box3d needs every camera's image and calibration. See docs/3d.md.")
        image_to_lidar = torch.stack([record["lidar_to_image"] for record in records]).inverse().float()
        batch = pad_images([view for record in records for view in record["image"]])
        batch = batch._replace(image_to_lidar=image_to_lidar.contiguous())
        if "instances" not in records[0]:
            return batch
        labels = [record["instances"].gt_classes for record in records]
        codes = [encode_boxes(record["instances"].gt_boxes3d) for record in records]
        file_names = tuple(str(record.get("file_name", "?")) for record in records)
        return batch._replace(targets=pad_targets(labels, codes, buckets), file_names=file_names)

    def build_outputs(self, detections: Detections, records: Records) -> list[dict[str, Any]]:
        size = tuple(records[0]["image"].shape[-2:])
        return [
            {"instances": Instances(size, pred_boxes3d=decode_boxes(codes), scores=scores, pred_classes=classes)}
            for codes, scores, classes in zip(*detections[:3], strict=True)
        ]
