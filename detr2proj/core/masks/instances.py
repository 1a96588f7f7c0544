"""Converts mask logits on the canvas (the padded input) to masks at the original image's resolution."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

_CHUNK_PIXELS = 1 << 21  # the approximate pixel count per resized chunk, chosen to fit the CPU cache


class ImageSizes(NamedTuple):
    """The (height, width) of the padded input (`canvas`), the unpadded `input` and the original image (`output`)."""

    canvas: tuple[int, int]
    input: tuple[int, int]
    output: tuple[int, int]


def resize_logits(logits: Tensor, sizes: ImageSizes, mode: str = "bilinear") -> Iterator[Tensor]:
    """Yields chunks of `logits` [M, h, w], resized to `sizes.output` with the interpolation `mode`.

    Each chunk is first resized bilinearly to `sizes.canvas` and cropped to `sizes.input`.
    """
    pixel_count = max(height * width for height, width in sizes)
    for chunk in logits.split(max(1, _CHUNK_PIXELS // pixel_count)) if len(logits) else ():
        chunk = F.interpolate(chunk[:, None], sizes.canvas, mode="bilinear")[..., : sizes.input[0], : sizes.input[1]]
        yield (chunk if sizes.output == sizes.input else F.interpolate(chunk, sizes.output, mode=mode))[:, 0]


def compute_mask_scores(logits: Tensor) -> Tensor:
    """Returns the mean probability of the positive `logits` [..., height, width] per mask, or 0 for an empty mask."""
    is_inside = (logits > 0).to(logits.dtype)
    return (logits.sigmoid() * is_inside).sum((-2, -1)) / (is_inside.sum((-2, -1)) + 1e-6)


class MaskCrop(NamedTuple):
    """A boolean mask that is False outside `rows` and `columns` of the original image."""

    rows: slice
    columns: slice
    pixels: Tensor


def compute_mask_crops(logits: Tensor, sizes: ImageSizes, mode: str, rescore: bool) -> tuple[list[MaskCrop], Tensor]:
    """Returns `resize_logits(...) > 0` and the mask scores [M], which are 1 if `rescore` is False.

    Resizing is a matrix product per axis, so only the region that a mask's positive logits reach is computed.
    """
    crops, scores = [], logits.new_ones(len(logits))
    row_weights, row_ranges = _compute_axis_weights((logits > 0).any(2), [size[0] for size in sizes], mode)
    column_weights, column_ranges = _compute_axis_weights((logits > 0).any(1), [size[1] for size in sizes], mode)
    for index, (mask_logits, rows, columns) in enumerate(zip(logits, row_ranges, column_ranges, strict=True)):
        region = row_weights[:, rows].T @ mask_logits @ column_weights[:, columns]
        crops.append(MaskCrop(rows, columns, region > 0))
        if rescore:
            scores[index] = compute_mask_scores(region)
    return crops, scores


def _compute_axis_weights(is_positive: Tensor, lengths: list[int], mode: str) -> tuple[Tensor, list[slice]]:
    """Returns one axis's resize matrix [cells, pixels], and the pixels that each row of `is_positive` affects."""
    identity = torch.eye(is_positive.shape[1], device=is_positive.device)[..., None]
    weights = torch.cat([*resize_logits(identity, ImageSizes(*((length, 1) for length in lengths)), mode)])[..., 0]
    is_affected, pixels = is_positive.float() @ weights > 0, torch.arange(weights.shape[1], device=weights.device)
    starts, stops = torch.where(is_affected, pixels, len(pixels)).amin(1), (is_affected * (pixels + 1)).amax(1)
    return weights, [*map(slice, starts.tolist(), stops.tolist())]


def paste_mask_crops(crops: Sequence[MaskCrop], size: tuple[int, int], device: torch.device) -> Tensor:
    """Returns boolean masks [len(crops), *size]."""
    masks = torch.zeros(len(crops), *size, dtype=torch.bool, device=device)
    for mask, crop in zip(masks, crops, strict=True):
        mask[crop.rows, crop.columns] = crop.pixels
    return masks
