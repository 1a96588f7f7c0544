"""Augmentations that a config selects by name, in INPUT.AUGMENTATIONS or INPUT.STRONG_AUGMENTATIONS."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from detectron2.data import transforms as T
from detectron2.structures import BitMasks, Boxes, Instances
from PIL import Image

from ..modeling.registry import PartRegistry

Sample = dict[str, Any]  # a mapper's output, with "image" and "instances"

# A factory takes the config, and returns a Detectron2 `Augmentation` or a `Composition`.
AUGMENTATION = PartRegistry("AUGMENTATIONS", prefix="INPUT")

_LUMA = np.array([0.299, 0.587, 0.114])


class Composition:
    """An augmentation that combines several finished samples. It must keep the size of `sample`'s image."""

    def __call__(self, sample: Sample, load_random_sample: Callable[[], Sample]) -> Sample:
        raise NotImplementedError


class ColourTransform(T.Transform):
    """Applies the affine map `matrix` [3, 4] to every RGB pixel."""

    def __init__(self, matrix: np.ndarray) -> None:
        self.matrix = matrix

    def apply_image(self, image: np.ndarray) -> np.ndarray:
        return np.asarray(Image.fromarray(image).convert("RGB", tuple(self.matrix.flat)))

    def apply_coords(self, coords: np.ndarray) -> np.ndarray:
        return coords

    def apply_segmentation(self, segmentation: np.ndarray) -> np.ndarray:
        return segmentation


class RandomColour(T.Augmentation):
    """Changes brightness, contrast, saturation and hue in one pass over the pixels."""

    def get_transform(self) -> T.Transform:
        brightness, contrast, saturation = np.random.uniform([0.875, 0.7, 0.5], [1.125, 1.3, 1.5])
        angle = 2 * np.pi * np.random.uniform(-0.05, 0.05)
        grey_axis = np.full(3, 3**-0.5)
        hue = np.cos(angle) * np.eye(3) + np.sin(angle) * np.cross(np.eye(3), grey_axis) + (1 - np.cos(angle)) / 3
        linear = brightness * contrast * (saturation * np.eye(3) + (1 - saturation) * _LUMA) @ hue
        return ColourTransform(np.column_stack([linear, np.full(3, 128 * (1 - contrast))]))


class QuarterTurnTransform(T.Transform):
    """Rotates an image of `height` x `width` counter-clockwise, `turn_count` times by 90 degrees."""

    def __init__(self, height: int, width: int, turn_count: int) -> None:
        self.height, self.width, self.turn_count = height, width, turn_count

    def apply_image(self, image: np.ndarray) -> np.ndarray:
        return np.rot90(image, self.turn_count)

    def apply_coords(self, coords: np.ndarray) -> np.ndarray:
        for turn in range(self.turn_count):
            coords = np.column_stack([coords[:, 1], (self.height if turn % 2 else self.width) - coords[:, 0]])
        return coords


class RandomQuarterTurn(T.Augmentation):
    def get_transform(self, image: np.ndarray) -> T.Transform:
        return QuarterTurnTransform(image.shape[0], image.shape[1], np.random.randint(4))


class RandomZoomOut(T.Augmentation):
    """Puts the image at a random position on a black canvas that is up to `max_factor` times as large."""

    def __init__(self, max_factor: float) -> None:
        self.max_factor = max_factor

    def get_transform(self, image: np.ndarray) -> T.Transform:
        margins = (np.array(image.shape[1::-1]) * np.random.uniform(0, self.max_factor - 1)).astype(int)
        offsets = np.random.randint(margins + 1)
        return T.PadTransform(*offsets.tolist(), *(margins - offsets).tolist(), pad_value=0)


class Mosaic(Composition):
    """With probability 0.5, fills a 2x2 grid with crops of the sample and three others, at half to full scale."""

    def __call__(self, sample: Sample, load_random_sample: Callable[[], Sample]) -> Sample:
        height, width = sample["image"].shape[1:]
        if np.random.rand() >= 0.5 or min(height, width) < 4:
            return sample
        x, y = (np.random.uniform(0.35, 0.65, 2) * (width, height)).astype(int).tolist()
        cells = [(0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)]
        sources = [sample, *(load_random_sample() for _ in cells[1:])]
        image = torch.empty_like(sample["image"])
        instances = [_paste_sample(source, image, cell) for source, cell in zip(sources, cells, strict=True)]
        return sample | {"image": image, "instances": Instances.cat(instances)}


def _paste_sample(sample: Sample, canvas: torch.Tensor, cell: tuple[int, int, int, int]) -> Instances:
    """Fills `cell` (left, top, right, bottom) of `canvas` with a crop of `sample`. Returns the visible objects."""
    (left, top, right, bottom), source = cell, sample["instances"]
    cell_size, source_size = np.array([right - left, bottom - top]), np.array(source.image_size[::-1])
    scale = max(np.random.uniform(0.5, 1), *(cell_size / source_size))
    crop_size = (cell_size / scale).round().astype(int).clip(1, source_size)
    transform = T.TransformList(
        [
            T.CropTransform(*np.random.randint(source_size - crop_size + 1).tolist(), *crop_size.tolist()),
            T.ResizeTransform(*crop_size[::-1].tolist(), *cell_size[::-1].tolist()),
        ]
    )
    pixels = transform.apply_image(sample["image"].permute(1, 2, 0).numpy())
    canvas[:, top:bottom, left:right] = torch.tensor(pixels).permute(2, 0, 1)
    instances = Instances(tuple(canvas.shape[1:]), gt_classes=source.gt_classes)
    if source.has("gt_masks"):
        masks = torch.zeros(len(source), *canvas.shape[1:], dtype=torch.bool)
        for mask, source_mask in zip(masks, source.gt_masks.tensor.byte().numpy(), strict=True):
            mask[top:bottom, left:right] = torch.tensor(transform.apply_segmentation(source_mask))
        instances.gt_masks = BitMasks(masks)
        instances.gt_boxes = instances.gt_masks.get_bounding_boxes()
    else:
        corners = transform.apply_box(source.gt_boxes.tensor.numpy()).clip(0, np.tile(cell_size, 2))
        instances.gt_boxes = Boxes(torch.from_numpy(corners + np.tile(cell[:2], 2)))
    return instances[instances.gt_boxes.nonempty(threshold=1)]


AUGMENTATION.named("colour")(lambda cfg: T.RandomApply(RandomColour(), 0.5))
AUGMENTATION.named("horizontal_flip")(lambda cfg: T.RandomFlip())
AUGMENTATION.named("vertical_flip")(lambda cfg: T.RandomFlip(horizontal=False, vertical=True))
AUGMENTATION.named("quarter_turn")(lambda cfg: RandomQuarterTurn())
AUGMENTATION.named("zoom_out")(lambda cfg: T.RandomApply(RandomZoomOut(cfg.INPUT.MAX_ZOOM_OUT), 0.5))
AUGMENTATION.named("crop")(lambda cfg: T.RandomApply(T.RandomCrop("relative_range", (0.5, 0.5)), 0.8))
AUGMENTATION.named("mosaic")(lambda cfg: Mosaic())
