"""Converts a data set record to a model input."""

from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode, configurable
from detectron2.data import DatasetMapper
from detectron2.data import transforms as T
from detectron2.structures import BitMasks, Boxes, BoxMode, Instances

from ..errors import UserError
from ..modeling.validation import has_mask_head
from .augmentation import SizeInput, build_augmentations, compute_read_size
from .images import compute_downscaled_size, read_image
from .masks import transform_masks
from .transforms import Composition

_MAX_CACHE_BYTES = 2 << 30  # tiles need images at their original size


class DetrDatasetMapper(DatasetMapper):
    """Drops crowd, ignored and empty objects, but keeps images without objects.

    With `use_instance_mask`, each box is the bounding box of the transformed mask.
    """

    @configurable
    def __init__(
        self,
        is_train: bool,
        *,
        augmentations: list[T.Augmentation | Composition],
        image_format: str = "RGB",
        apply_exif: bool = True,
        bit_depth: int = 0,
        shrink_to: int = 0,
        cache_size: int = 0,
        use_instance_mask: bool = False,
    ) -> None:
        self.compositions = [
            item for item in augmentations if isinstance(item, Composition)
        ]  # the loader applies these
        augmentations = [item for item in augmentations if not isinstance(item, Composition)]
        super().__init__(
            is_train, augmentations=augmentations, image_format=image_format, use_instance_mask=use_instance_mask
        )
        self.apply_exif, self.shrink_to, self.cache_size = apply_exif, shrink_to, cache_size
        self.bit_depth = bit_depth
        self._cache: dict[str, np.ndarray] = {}

    @classmethod
    def from_config(cls, cfg: CfgNode, is_train: bool = True, strong: bool = True) -> dict[str, Any]:
        return dict(
            is_train=is_train,
            augmentations=build_augmentations(cfg, is_train, strong),
            image_format=cfg.INPUT.FORMAT,
            apply_exif=cfg.INPUT.APPLY_EXIF,
            bit_depth=cfg.INPUT.BIT_DEPTH,
            shrink_to=compute_read_size(cfg) if is_train else 0,
            use_instance_mask=has_mask_head(cfg),
            cache_size=cfg.DATALOADER.CACHE_IMAGES if is_train else 0,
        )

    def __call__(self, record: dict[str, Any]) -> dict[str, Any]:
        pixels = self._read_pixels(record)
        result = {key: value for key, value in record.items() if key != "annotations"}
        result["image"], transforms = self.transform(pixels)
        if not self.is_train:
            return result
        objects = [row for row in record.get("annotations", ()) if not (row.get("iscrowd") or row.get("ignore"))]
        classes = torch.tensor([annotation["category_id"] for annotation in objects], dtype=torch.int64)
        instances = Instances(size := tuple(result["image"].shape[1:]), gt_classes=classes)
        if self.use_instance_mask:
            transforms = T.TransformList(
                [T.ResizeTransform(record["height"], record["width"], *pixels.shape[:2]), transforms]
            )
            instances.gt_masks = BitMasks(
                torch.from_numpy(transform_masks(record | {"annotations": objects}, transforms, size))
            )
            instances.gt_boxes = instances.gt_masks.get_bounding_boxes()
        else:
            corners = [BoxMode.convert(list(row["bbox"]), row["bbox_mode"], BoxMode.XYXY_ABS) for row in objects]
            box_scale = [pixels.shape[1] / record["width"], pixels.shape[0] / record["height"]] * 2
            instances.gt_boxes = Boxes(torch.from_numpy(transforms.apply_box(np.reshape(corners, (-1, 4)) * box_scale)))
            instances.gt_boxes.clip(size)
        return result | {"instances": instances[instances.gt_boxes.nonempty()]}

    def transform(self, pixels: np.ndarray) -> tuple[torch.Tensor, T.Transform]:
        """Converts RGB `pixels` [height, width, 3] to a model input [3, height, width]. Also returns the transforms."""
        inputs = T.AugInput(pixels)
        transforms = self.augmentations(inputs)
        image = inputs.image[..., ::-1] if self.image_format == "BGR" else inputs.image
        return torch.from_numpy(image.copy()).permute(2, 0, 1), transforms

    def compute_output_size(self, height: int, width: int) -> tuple[int, int]:
        """Returns the (height, width) that `__call__` produces from the same RNG state, without reading the image."""
        inputs = SizeInput(*compute_downscaled_size((height, width), self.shrink_to))
        self.augmentations(inputs)
        return inputs.image.shape[0], inputs.image.shape[1]

    def share_cache(self, other: "DetrDatasetMapper") -> None:
        self._cache = other._cache

    def _read_pixels(self, record: dict[str, Any]) -> np.ndarray:
        file_name = record["file_name"]
        if file_name in self._cache:
            return self._cache[file_name]
        pixels, (height, width) = read_image(file_name, self.shrink_to, self.apply_exif, self.bit_depth)
        if (height, width) != (record["height"], record["width"]):
            raise UserError(
                f"'{file_name}' is {width}x{height}, but its annotations specify {record['width']}x{record['height']}."
            )
        if len(self._cache) < min(self.cache_size, _MAX_CACHE_BYTES // pixels.nbytes):
            self._cache[file_name] = pixels
        return pixels
