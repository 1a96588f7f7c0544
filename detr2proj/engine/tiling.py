"""Sliced inference (SAHI): predicts overlapping tiles and the whole image, and merges their detections."""

import math
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.layers import batched_nms
from detectron2.structures import Boxes, Instances
from detectron2.structures.boxes import pairwise_intersection
from torch import Tensor, nn

from ..data import DetrDatasetMapper
from ..errors import UserError
from ..modeling import DetrDetector

MIN_TILE_SIZE, MAX_TILE_COUNT = 32, 10_000
_OVERLAP = 0.2
_MERGE_OVERLAP = 0.5
_CANDIDATES_PER_DETECTION = 20  # bounds the input of NMS, whose time is quadratic

Window = tuple[slice, slice]  # rows and columns


class MaskCrop(NamedTuple):
    window: Window
    pixels: np.ndarray


def list_tiles(height: int, width: int, tile_size: int) -> list[Window]:
    """Returns the tiles. The last row and column are shifted back to the border, so no tile is padded."""
    stride = tile_size - int(_OVERLAP * tile_size)
    spans = [
        [
            slice(start, min(start + tile_size, side))
            for start in (*range(0, side - tile_size, stride), max(side - tile_size, 0))
        ]
        for side in (height, width)
    ]
    if (count := math.prod(map(len, spans))) > MAX_TILE_COUNT:
        raise UserError(
            f"A tile size of {tile_size} cuts {width}x{height} into {count} tiles; the limit is {MAX_TILE_COUNT}."
        )
    return list(product(*spans))  # type: ignore[arg-type]


def check_tiling(task: Any, tile_size: int) -> None:
    if tile_size < MIN_TILE_SIZE:
        raise UserError(f"The tile size must be at least {MIN_TILE_SIZE} pixels, got {tile_size}.")
    if not set(task.metrics) <= {"bbox", "segm"}:
        raise UserError("Tiles support boxes and instance masks, but not panoptic segments or 3D boxes.")


def detect_in_tiles(
    detect: Callable[[np.ndarray], Instances],
    pixels: np.ndarray,
    tile_size: int,
    merges_boxes: bool,
    limit: int | None = None,
) -> Instances:
    """Returns the best `limit` merged detections of `detect`, which returns CPU Instances for an image.

    merges_boxes: enclose the parts of an object that tile borders cut. Otherwise NMS applies, for AP.
    """
    height, width = pixels.shape[:2]
    if len(tiles := list_tiles(height, width, tile_size)) == 1:
        return detect(pixels)[:limit]
    parts, crops = [], []
    for index, (rows, columns) in enumerate([*tiles, (slice(0, height), slice(0, width))]):
        fields = dict((instances := detect(pixels[rows, columns])).get_fields())
        instances.pred_boxes.clip(instances.image_size)
        fields["pred_boxes"] = Boxes(instances.pred_boxes.tensor + torch.tensor([columns.start, rows.start] * 2))
        has_masks = "pred_masks" in fields
        crops += [_crop_mask(mask.numpy(), rows.start, columns.start) for mask in fields.pop("pred_masks", ())]
        parts.append(Instances((height, width), **fields, tile=torch.full((len(instances),), index)))
    detections = Instances.cat(parts)
    boxes, scores, classes = detections.pred_boxes.tensor, detections.scores, detections.pred_classes
    if merges_boxes:
        groups = _group_parts(detections)[:limit]
    else:
        rows = scores.argsort(descending=True, stable=True)[: limit and _CANDIDATES_PER_DETECTION * limit]
        groups = rows[batched_nms(boxes[rows], scores[rows], classes[rows], _MERGE_OVERLAP)][:limit, None].tolist()
    merged = detections[torch.tensor([group[0] for group in groups], dtype=torch.int64)]
    merged.remove("tile")
    for box, group in zip(merged.pred_boxes.tensor, groups, strict=True):
        if len(group) > 1:
            box[:2], box[2:] = boxes[group, :2].amin(0), boxes[group, 2:].amax(0)
    if has_masks:
        masks = np.zeros((len(groups), height, width), bool)  # pages that are never written take no memory
        for mask, group in zip(masks, groups, strict=True):
            for index in group:
                mask[crops[index].window] |= crops[index].pixels
        merged.pred_masks = torch.from_numpy(masks)
    return merged


def _crop_mask(mask: np.ndarray, top: int, left: int) -> MaskCrop:
    """Returns the occupied rectangle of a tile's `mask`, positioned in the whole image."""
    rows, columns = np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
    y0, y1, x0, x1 = (rows[0], rows[-1] + 1, columns[0], columns[-1] + 1) if len(rows) else (0, 0, 0, 0)
    return MaskCrop((slice(top + y0, top + y1), slice(left + x0, left + x1)), mask[y0:y1, x0:x1].copy())


def _group_parts(detections: Instances) -> list[list[int]]:
    """Returns the indices of each object's detections, best first, in descending order of score.

    A detection is merged with those of its class that cover half of the smaller box, but at most one from each
    other tile: two detections in one tile are two objects.
    """
    boxes, areas, tiles = detections.pred_boxes, detections.pred_boxes.area(), detections.tile.tolist()
    is_unassigned, groups = torch.ones(len(detections), dtype=torch.bool), []
    for index in detections.scores.argsort(descending=True, stable=True).tolist():
        if not is_unassigned[index]:
            continue
        candidates = (is_unassigned & (detections.pred_classes == detections.pred_classes[index])).nonzero()[:, 0]
        intersections = pairwise_intersection(boxes[index], boxes[candidates])[0]
        is_part = intersections >= _MERGE_OVERLAP * areas[candidates].minimum(areas[index]).clamp(min=1e-6)
        ious = (intersections / (areas[candidates] + areas[index] - intersections))[is_part]
        members = {tiles[index]: index}
        for candidate in candidates[is_part][ious.argsort(descending=True)].tolist():
            members.setdefault(tiles[candidate], candidate)
        groups.append(list(members.values()))
        is_unassigned[groups[-1]] = False
    return groups


class TiledDetector(nn.Module):
    """Evaluates `model` on the tiles of records whose "image" has its original size."""

    def __init__(self, model: DetrDetector, cfg: CfgNode) -> None:
        super().__init__()
        check_tiling(model.task, cfg.INPUT.TILE_SIZE)
        self.model, self.task, self.device, self.training = model, model.task, model.device, model.training
        self.mapper, self.cfg = DetrDatasetMapper(cfg, is_train=False), cfg

    def _detect_objects(self, pixels: np.ndarray) -> Instances:
        record = {"image": self.mapper.transform(pixels)[0], "height": pixels.shape[0], "width": pixels.shape[1]}
        return self.model([record])[0]["instances"].to("cpu")

    def forward(self, records: Sequence[dict[str, Tensor]]) -> list[dict[str, Instances]]:
        tile_size, limit = self.cfg.INPUT.TILE_SIZE, self.cfg.TEST.DETECTIONS_PER_IMAGE
        images = (record["image"].permute(1, 2, 0).numpy() for record in records)
        return [
            {"instances": detect_in_tiles(self._detect_objects, image, tile_size, False, limit)} for image in images
        ]
