"""Flattens feature maps to the transformer's tokens."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from ..position import AxisPosition, ImagePosition
from ..structures import Batch, Features


class FusionNeck(nn.Module):
    """Flattens the levels that `fusion(maps, padding)` returns. Adds no level embedding."""

    def __init__(
        self, fusion: nn.Module, *, position: ImagePosition, axes: AxisPosition | None, masks_padding: bool
    ) -> None:
        super().__init__()
        self.fusion, self.position, self.axes, self.masks_padding = fusion, position, axes, masks_padding

    def forward(self, maps: Sequence[Tensor], batch: Batch) -> Features:
        padding = batch.padding if self.masks_padding else None
        return flatten_levels(self.fusion(maps, padding), padding, self.position, self.axes)


def flatten_levels(
    levels: Sequence[Tensor],
    padding: Tensor | None,
    position: Callable[[Tensor, Tensor | None], Tensor],
    axes: AxisPosition | None = None,
    level_embedding: Tensor | None = None,
) -> Features:
    """Flattens `levels`, each [B, D, h, w] and finest first. `padding` [B, height, width] marks padded pixels."""
    shapes = tuple((x.shape[2], x.shape[3]) for x in levels)
    masks = [None if padding is None else _downsample_mask(padding, shape) for shape in shapes]
    valid = [
        torch.ones_like(x[:, 0], dtype=torch.bool) if mask is None else ~mask
        for x, mask in zip(levels, masks, strict=True)
    ]
    positions = [position(x, mask) for x, mask in zip(levels, masks, strict=True)]
    if level_embedding is not None:
        positions = [encoding + level for encoding, level in zip(positions, level_embedding, strict=True)]
    sides = [_create_scalar_tensor(side, levels[0]) for shape in shapes for side in shape[::-1]]
    extents = torch.stack(sides).view(-1, 2)
    valid_extents = [torch.stack([v[:, 0].sum(1), v[:, :, 0].sum(1)], -1) for v in valid]  # [B, 2] each
    return Features(
        tokens=torch.cat([x.flatten(2).transpose(1, 2) for x in levels], 1).float(),  # residual sums stay float32
        position=torch.cat(positions, 1),
        padding=None if padding is None else ~torch.cat([v.flatten(1) for v in valid], 1),
        shapes=shapes,
        extents=extents,
        valid_ratios=torch.stack(valid_extents, 1) / extents,
        centres=torch.cat([_compute_cell_centres(*level) for level in zip(shapes, valid_extents, strict=True)], 1),
        axes=None if axes is None else axes(valid[0]),
    )


def _create_scalar_tensor(size: int, like: Tensor) -> Tensor:
    """Returns `size` as a scalar tensor. Unlike `torch.tensor`, this keeps `size` symbolic in an exported graph."""
    return torch.scalar_tensor(size, dtype=torch.float32, device=like.device)


def _downsample_mask(mask: Tensor, shape: tuple[int, int]) -> Tensor:
    """Resizes `mask` to `shape` by nearest-neighbour indexing, because ONNX Runtime's resize rounds differently."""
    for axis, size in enumerate(shape, 1):
        step = _create_scalar_tensor(mask.shape[axis], mask) / _create_scalar_tensor(size, mask)
        mask = mask.index_select(axis, (torch.arange(size, device=mask.device) * step).long())
    return mask


def _compute_cell_centres(shape: tuple[int, int], valid_extent: Tensor) -> Tensor:
    y, x = torch.meshgrid(*(torch.arange(n, device=valid_extent.device) + 0.5 for n in shape), indexing="ij")
    return torch.stack([x, y], -1).flatten(0, 1) / valid_extent[:, None]
