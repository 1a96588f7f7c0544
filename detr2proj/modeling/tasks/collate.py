"""Pads images and targets into a `Batch`. These functions run in loader workers, and use no model state."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from detectron2.config import CfgNode
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ...core.structures import Batch, Targets

Records = Sequence[dict[str, Any]]

_DEFAULT_TARGET_SLOTS = 100  # no COCO image has more objects


@dataclass(frozen=True)
class ShapeBuckets:
    """Rounds image sizes and target slot counts up, to limit the number of distinct batch shapes."""

    size_multiple: int
    min_target_slots: int

    @classmethod
    def from_config(cls, cfg: CfgNode) -> "ShapeBuckets | None":
        if cfg.INPUT.SIZE_MULTIPLE <= 0:
            return None
        # Up to DENOISING.NUM target slots add no denoising queries.
        return cls(cfg.INPUT.SIZE_MULTIPLE, cfg.MODEL.DETR.DENOISING.NUM or _DEFAULT_TARGET_SLOTS)

    def round_side(self, side: int) -> int:
        return math.ceil(side / self.size_multiple) * self.size_multiple

    def round_slot_count(self, object_count: int) -> int:
        """Rounds `object_count` up to `min_target_slots` times a power of two."""
        return self.min_target_slots << (max(object_count - 1, 0) // self.min_target_slots).bit_length()


def compute_padded_size(
    images: Sequence[Tensor], multiple: int, buckets: ShapeBuckets | None = None
) -> tuple[int, int]:
    """Returns the largest height and width, rounded up to the bucket and then to `multiple`."""
    sides = (max(image.shape[axis] for image in images) for axis in (1, 2))
    height, width = (side if buckets is None else buckets.round_side(side) for side in sides)
    return height + -height % multiple, width + -width % multiple


def pad_images(images: Sequence[Tensor], buckets: ShapeBuckets | None = None, multiple: int = 1) -> Batch:
    sizes, padded_size = [tuple(image.shape[1:]) for image in images], compute_padded_size(images, multiple, buckets)
    # Convolutions are fastest in channels-last layout.
    padded = images[0].new_zeros(len(images), *padded_size, len(images[0])).permute(0, 3, 1, 2)
    for destination, image in zip(padded, images, strict=True):
        destination[:, : image.shape[1], : image.shape[2]] = image
    return Batch(padded, torch.tensor(sizes) if buckets is not None or set(sizes) != {padded_size} else None)


def pad_targets(labels: Sequence[Tensor], boxes: Sequence[Tensor], buckets: ShapeBuckets | None = None) -> Targets:
    counts = [len(image_labels) for image_labels in labels]
    shape = (len(counts), max(1, *counts) if buckets is None else buckets.round_slot_count(max(counts)))
    targets = Targets(
        labels[0].new_zeros(shape), boxes[0].new_full((*shape, boxes[0].shape[-1]), 0.5), torch.tensor(counts)
    )
    for index, count in enumerate(counts):
        targets.labels[index, :count], targets.boxes[index, :count] = labels[index], boxes[index]
    return targets


def copy_to_device[Tree](tensors: Tree, device: torch.device) -> Tree:
    """Copies every tensor in `tensors` to `device` without synchronising."""
    return tree_map_only(Tensor, lambda tensor: tensor.to(device, non_blocking=True), tensors)
