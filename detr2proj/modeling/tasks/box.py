"""2D box detection."""

from dataclasses import dataclass
from typing import Any

from detectron2.structures import Boxes, Instances

from ...core.boxes import BoxCoder, convert_from_corners, convert_to_corners
from ...core.layers import create_device_tensor
from ...core.postprocess import Detections
from ...core.structures import Batch
from .collate import Records, ShapeBuckets, compute_padded_size, pad_images, pad_targets


@dataclass(frozen=True)
class BoxTask:
    """Box detection. If `canvas_multiple` is not 0, pads inputs to a multiple of that value.

    Boxes are then fractions of the padded size.
    """

    box_coder: BoxCoder
    metrics: tuple[str, ...] = ("bbox",)
    canvas_multiple: int = 0

    @property
    def provides(self) -> frozenset[str]:
        return frozenset({"canvas_boxes"} if self.canvas_multiple else ())

    def compute_canvas_size(self, records: Records) -> tuple[int, int]:
        """Returns the (height, width) that inference pads `records` to."""
        return compute_padded_size([record["image"] for record in records], self.canvas_multiple or 1)

    def collate_records(self, records: Records, buckets: ShapeBuckets | None = None) -> Batch:
        batch = pad_images([record["image"] for record in records], buckets, self.canvas_multiple or 1)
        if "instances" not in records[0]:
            return batch
        labels, boxes = [], []
        for instances in (record["instances"] for record in records):
            height, width = batch.images.shape[2:] if self.canvas_multiple else instances.image_size
            corners = instances.gt_boxes.tensor
            labels.append(instances.gt_classes.long())
            boxes.append(convert_from_corners(corners / corners.new_tensor([width, height] * 2)))
        file_names = tuple(str(record.get("file_name", "?")) for record in records)
        return batch._replace(targets=pad_targets(labels, boxes, buckets), file_names=file_names)

    def build_outputs(self, detections: Detections, records: Records) -> list[dict[str, Any]]:
        outputs, canvas_size = [], self.compute_canvas_size(records)
        for record, boxes, scores, classes in zip(records, *detections[:3], strict=True):
            input_height, input_width = record["image"].shape[1:]
            height, width = record.get("height", input_height), record.get("width", input_width)
            scale = [width, height]
            if self.canvas_multiple:
                scale = [width * canvas_size[1] / input_width, height * canvas_size[0] / input_height]
            corners = convert_to_corners(boxes) * create_device_tensor(scale * 2, boxes.device)
            instances = Instances((height, width), pred_boxes=Boxes(corners), scores=scores, pred_classes=classes)
            outputs.append({"instances": instances})
        return outputs
