"""PETR's augmentations, which update the camera matrices together with the images and the scene."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.structures import Instances
from PIL import Image

from ...errors import UserError
from ..mapper import DetrDatasetMapper
from .geometry import build_poses, build_yaw_rotations, transform_boxes


class MultiViewMapper(DetrDatasetMapper):
    """Converts a record of `MultiViewDataset` to an input of the task "box3d". One draw serves all views."""

    def __init__(self, cfg: CfgNode, is_train: bool = True, strong: bool = True) -> None:
        super().__init__(
            is_train,
            augmentations=[],
            image_format=cfg.INPUT.FORMAT,
            apply_exif=False,  # the calibration refers to the stored pixels
            bit_depth=cfg.INPUT.BIT_DEPTH,
            cache_size=cfg.DATALOADER.CACHE_IMAGES if is_train else 0,
        )
        if is_train and (
            cfg.INPUT.AUGMENTATIONS or cfg.INPUT.STRONG_AUGMENTATIONS or cfg.INPUT.RANDOM_FLIP == "vertical"
        ):
            raise UserError(
                "INPUT.AUGMENTATIONS, INPUT.STRONG_AUGMENTATIONS and vertical flips do not apply to 3D boxes. "
                "Use the keys under INPUT.VIEWS."
            )
        self.settings, self.flips = cfg.INPUT.VIEWS, cfg.INPUT.RANDOM_FLIP == "horizontal"
        self.detection_range = np.reshape(cfg.MODEL.DETR.BOX3D.DETECTION_RANGE, (2, 3))[:, :2]
        self.pixel_mean = torch.tensor(cfg.MODEL.PIXEL_MEAN).round().byte()

    def compute_output_size(self, height: int, width: int) -> tuple[int, int]:
        return self.settings.SIZE[0], self.settings.SIZE[1]

    def __call__(self, record: dict[str, Any]) -> dict[str, Any]:
        result = {key: record[key] for key in ("file_name", "image_id")}
        result |= self.transform_views([self._read_pixels(view) for view in record["views"]], record["lidar_to_image"])
        if not self.is_train:
            return result
        (low, high), boxes = self.detection_range, record["boxes3d"]
        is_inside = ((low < boxes[:, :2]) & (boxes[:, :2] < high)).all(1)
        angle, scale = (
            np.random.uniform(-1, 1) * self.settings.MAX_ROTATION,
            np.random.uniform(*self.settings.SCENE_SCALES),
        )
        rotation = build_poses(build_yaw_rotations(angle), 0)
        boxes = transform_boxes(rotation, boxes[is_inside]) * [*[scale] * 6, 1, scale, scale]
        result["lidar_to_image"] @= torch.from_numpy(rotation.T / [scale, scale, scale, 1])
        if np.random.rand() < self.settings.GRID_MASK:
            result["image"].permute(0, 2, 3, 1)[:, _draw_grid_mask(*self.settings.SIZE)] = self.pixel_mean
        labels, boxes = torch.from_numpy(record["labels"][is_inside]), torch.from_numpy(boxes).float()
        return result | {"instances": Instances(tuple(self.settings.SIZE), gt_classes=labels, gt_boxes3d=boxes)}

    def transform_views(self, views: Sequence[np.ndarray], lidar_to_image: np.ndarray) -> dict[str, torch.Tensor]:
        """Scales, crops and flips RGB `views`. Returns "image" [V, 3, height, width] and its "lidar_to_image"."""
        (height, width), factor, position, is_flipped = self.settings.SIZE, 1.0, 0.5, False
        if self.is_train:
            factor, position = np.random.uniform(*self.settings.SCALES), np.random.rand()
            is_flipped = self.flips and np.random.rand() < 0.5
        images, pixel_maps = [], np.tile(np.eye(4), (len(views), 1, 1))
        for pixels, pixel_map in zip(views, pixel_maps, strict=True):
            scale = factor * max(height / pixels.shape[0], width / pixels.shape[1])
            scaled_height, scaled_width = (max(1, int(side * scale + 1e-6)) for side in pixels.shape[:2])
            left, top = int(position * max(scaled_width - width, 0)), scaled_height - height
            image = Image.fromarray(pixels).resize((scaled_width, scaled_height), Image.Resampling.BICUBIC)
            images.append(
                np.asarray(image.crop((left, top, left + width, top + height)))[:, :: -1 if is_flipped else 1]
            )
            pixel_map[:2, :3] = [[scaled_width / pixels.shape[1], 0, -left], [0, scaled_height / pixels.shape[0], -top]]
            if is_flipped:
                pixel_map[0] = width * pixel_map[2] - pixel_map[0]
        stacked = np.stack([image[..., ::-1] if self.image_format == "BGR" else image for image in images])
        matrices = torch.from_numpy(pixel_maps @ lidar_to_image)
        return {"image": torch.from_numpy(stacked).permute(0, 3, 1, 2), "lidar_to_image": matrices}


def _draw_grid_mask(height: int, width: int) -> torch.Tensor:
    """Returns GridMask's erased pixels [height, width]: those in neither a band of rows nor a band of columns."""
    period = np.random.randint(2, max(height, 3))
    rows, columns = (
        (torch.arange(side) + np.random.randint(period)) % period >= math.ceil(period / 2) for side in (height, width)
    )
    return rows[:, None] & columns
