"""DETR's augmentations, built from Detectron2's transforms."""

from collections.abc import Sequence

import numpy as np
from detectron2.config import CfgNode
from detectron2.data import transforms as T

from .transforms import AUGMENTATION, ColourTransform, Composition


class Resize(T.Augmentation):
    """Resizes the short side to one of `short_sides`. The long side is truncated, whereas Detectron2 rounds it.

    If `square`, both sides get that length.
    """

    def __init__(self, short_sides: Sequence[int], max_size: int, square: bool = False) -> None:
        self.short_sides, self.max_size, self.square = short_sides, max_size, square

    def get_transform(self, image: np.ndarray) -> T.Transform:
        height, width = image.shape[:2]
        short, long = sorted((height, width))
        new_short = int(np.random.choice(self.short_sides)) if len(self.short_sides) > 1 else self.short_sides[0]
        if new_short == 0:  # 0 disables resizing, as in Detectron2
            return T.NoOpTransform()
        if self.square:
            return T.ResizeTransform(height, width, new_short, new_short)
        if new_short * long > self.max_size * short:
            new_short = max(1, round(self.max_size * short / long))
        new_long = min(new_short * long // short, self.max_size)
        return T.ResizeTransform(height, width, *((new_short, new_long) if height < width else (new_long, new_short)))


class RandomScale(T.Augmentation):
    """Sets the long side to `size` times a factor drawn from the range `scales`. No side becomes 0."""

    def __init__(self, size: int, scales: Sequence[float]) -> None:
        self.size, self.scales = size, scales

    def get_transform(self, image: np.ndarray) -> T.Transform:
        scale = self.size * np.random.uniform(self.scales[0], self.scales[1]) / max(image.shape[:2])
        return T.ResizeTransform(*image.shape[:2], *(max(1, round(side * scale)) for side in image.shape[:2]))


class RandomTile(T.Augmentation):
    """Crops a random tile. A quarter of the images stay whole, since tiled inference also sees the whole image."""

    def __init__(self, size: int) -> None:
        self.size = size

    def get_transform(self, image: np.ndarray) -> T.Transform:
        if np.random.rand() < 0.25:
            return T.NoOpTransform()
        size = np.minimum(image.shape[1::-1], self.size)
        return T.CropTransform(*np.random.randint(image.shape[1::-1] - size + 1).tolist(), *size.tolist())


class RandomApplyList(T.Augmentation):
    """Applies all `augmentations` with probability 0.5. Detectron2's `RandomApply` does not accept a list."""

    def __init__(self, augmentations: list[T.Augmentation]) -> None:
        self.augmentations = T.AugmentationList(augmentations)

    def __call__(self, inputs: T.AugInput) -> T.Transform:
        return self.augmentations(inputs) if np.random.rand() < 0.5 else T.NoOpTransform()


class SizeInput(T.AugInput):
    """Tracks an image's size through the augmentations without pixel data, consuming the same random numbers."""

    def __init__(self, height: int, width: int) -> None:
        self.image = np.broadcast_to(np.uint8(0), (height, width, 3))

    def transform(self, tfm: T.Transform) -> None:
        if isinstance(tfm, T.TransformList):
            for transform in tfm.transforms:
                self.transform(transform)
        elif isinstance(tfm, T.PadTransform):
            height, width = self.image.shape[:2]
            self.image = np.broadcast_to(np.uint8(0), (height + tfm.y0 + tfm.y1, width + tfm.x0 + tfm.x1, 3))
        elif isinstance(tfm, T.ResizeTransform):
            self.image = np.broadcast_to(np.uint8(0), (tfm.new_h, tfm.new_w, 3))
        elif not isinstance(tfm, ColourTransform):
            self.image = tfm.apply_image(self.image)  # flips, turns and crops return views


def compute_crop_sides(cfg: CfgNode) -> list[int]:
    """Returns CROP.MIN_SIZES. If SHRINK_TO is set, scales them so that the largest is at least max(MIN_SIZE_TRAIN)."""
    settings = cfg.INPUT
    scale = max(1, max(settings.MIN_SIZE_TRAIN) / max(settings.CROP.MIN_SIZES)) if settings.SHRINK_TO else 1
    return [round(side * scale) for side in settings.CROP.MIN_SIZES]


def compute_read_size(cfg: CfgNode) -> int:
    """Returns SHRINK_TO, increased to the largest short side that the augmentations require. 0 means full size."""
    settings = cfg.INPUT
    if (
        not settings.SHRINK_TO
        or settings.TILE_SIZE
        or 0 in settings.MIN_SIZE_TRAIN
        or settings.LARGE_SCALE_JITTER.ENABLED
    ):
        return 0
    return max(
        settings.SHRINK_TO, *settings.MIN_SIZE_TRAIN, *(compute_crop_sides(cfg) if settings.CROP.ENABLED else ())
    )


def build_augmentations(cfg: CfgNode, is_train: bool, strong: bool = True) -> list[T.Augmentation | Composition]:
    """Returns the augmentations in their order of application. `strong` includes INPUT.STRONG_AUGMENTATIONS."""
    settings = cfg.INPUT
    if not is_train:
        return [Resize([settings.MIN_SIZE_TEST], settings.MAX_SIZE_TEST, settings.SQUARE)]
    names = [*settings.AUGMENTATIONS, *(settings.STRONG_AUGMENTATIONS if strong else ())]
    augmentations = [RandomTile(settings.TILE_SIZE)] if settings.TILE_SIZE else []
    augmentations += [AUGMENTATION.get_factory(name)(cfg) for name in names]
    if settings.RANDOM_FLIP != "none":
        vertical = settings.RANDOM_FLIP == "vertical"
        augmentations.append(T.RandomFlip(horizontal=not vertical, vertical=vertical))
    if (jitter := settings.LARGE_SCALE_JITTER).ENABLED:
        square = (jitter.SIZE, jitter.SIZE)
        return [*augmentations, RandomScale(jitter.SIZE, jitter.SCALES), T.FixedSizeCrop(square, pad_value=128)]
    if settings.CROP.ENABLED:
        crop_sides = compute_crop_sides(cfg)
        # DETR has no max_size here. This limit only bounds memory use for extreme aspect ratios.
        resize = Resize(crop_sides, max_size=20 * max(crop_sides))
        augmentations.append(RandomApplyList([resize, T.RandomCrop(settings.CROP.TYPE, settings.CROP.SIZE)]))
    sides = settings.MIN_SIZE_TRAIN
    if settings.MIN_SIZE_TRAIN_SAMPLING == "range":
        sides = range(min(sides), max(sides) + 1)
    return [*augmentations, Resize(sides, settings.MAX_SIZE_TRAIN, settings.SQUARE)]
