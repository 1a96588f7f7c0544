"""PETR's neck: the tokens of all views, with positions that encode each cell's ray in 3D."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..boxes import compute_logit
from ..boxes3d import LOGIT_EPS, Range
from ..layers import MLP, Linear, call_in_float32
from ..position import encode_sine
from ..regions import compile_region
from ..structures import Batch, Features
from .tokens import flatten_levels

_MIN_DEPTH = 1.0


class TopDownFusion(nn.Module):
    """The finest output of a feature pyramid network."""

    def __init__(self, in_channels: Sequence[int], dim: int) -> None:
        super().__init__()
        self.laterals = nn.ModuleList(nn.Conv2d(channels, dim, 1) for channels in in_channels)
        self.output = nn.Conv2d(dim, dim, 3, padding=1)
        for name, parameter in self.named_parameters():
            nn.init.zeros_(parameter) if name.endswith("bias") else nn.init.xavier_uniform_(parameter)

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        *finer_maps, x = (lateral(x) for lateral, x in zip(self.laterals, maps, strict=True))
        for finer in reversed(finer_maps):
            x = finer + F.interpolate(x, finer.shape[2:])
        return self.output(x)


class CameraNeck(nn.Module):
    """Returns one level, in which the views' maps are stacked vertically. Several input maps are fused first.

    With `centre_range`, each token predicts its depth, as in 3DPPE (Shu et al., 2023). `Features.centres` is then the
    resulting point's x and y, as fractions of that range.
    """

    needs = frozenset({"cameras"})
    provides = frozenset({"camera_tokens"})

    def __init__(
        self,
        *,
        in_channels: Sequence[int],
        dim: int,
        depth_count: int,
        position_range: Range,
        norm: bool,
        centre_range: Range | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.depth_count, self.position_range = dim, depth_count, position_range
        self.fusion = TopDownFusion(in_channels, dim) if len(in_channels) > 1 else None
        self.projection = nn.Conv2d(in_channels[0] if self.fusion is None else dim, dim, 1)
        self.norm = nn.GroupNorm(32, dim) if norm else nn.Identity()
        self.geometry_mlp, self.index_mlp = MLP(3 * depth_count, 4 * dim, dim), MLP(3 * dim // 2, 4 * dim, dim)
        self.centre_range, self.depth = centre_range, None if centre_range is None else Linear(dim, 1)

    def compute_frustum_points(self, image_to_lidar: Tensor, image_size: Sequence[int], shape: Sequence[int]) -> Tensor:
        """Returns points [B, V * h * w, depths, 3] on the ray through each cell's top-left corner.

        Coordinates are fractions of the position range. The spacing of the depths grows linearly.
        """
        steps, max_depth = torch.arange(self.depth_count, device=image_to_lidar.device), self.position_range[0][1]
        depths = _MIN_DEPTH + (max_depth - _MIN_DEPTH) * steps * (steps + 1) / (len(steps) * (len(steps) + 1))
        origins, rays = _compute_rays(image_to_lidar, image_size, shape)
        return _convert_to_fractions(origins[:, :, None] + depths[:, None] * rays[:, :, None], self.position_range)

    def _encode_indices(self, counts: Sequence[int], device: torch.device) -> Tensor:
        """Returns the encoding [V * h * w, 3 D / 2] of each token's view, row and column, sines before cosines."""
        fractions = torch.cartesian_prod(*((torch.arange(n, device=device) + 1) / (n + 1e-6) for n in counts))
        return encode_sine(fractions, self.dim // 2).unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(1)

    @compile_region()
    def _compute_position(self, image_to_lidar: Tensor, image_size: tuple[int, ...], shape: tuple[int, ...]) -> Tensor:
        points = self.compute_frustum_points(image_to_lidar, image_size, shape)
        indices = self._encode_indices((image_to_lidar.shape[1], *shape), points.device)
        return self.geometry_mlp(compute_logit(points, LOGIT_EPS).flatten(2)).float() + self.index_mlp(indices)

    def forward(self, maps: Sequence[Tensor], batch: Batch) -> Features:
        assert batch.image_to_lidar is not None
        x = self.norm(self.projection(maps[0] if self.fusion is None else self.fusion(maps)))
        position = self._compute_position(batch.image_to_lidar, tuple(batch.images.shape[2:]), tuple(x.shape[2:]))
        stacked = x.permute(0, 2, 3, 1).reshape(len(position), -1, x.shape[3], self.dim).permute(0, 3, 1, 2)
        features = flatten_levels([stacked], None, lambda *_: position)
        if self.depth is None or self.centre_range is None:
            return features
        origins, rays = _compute_rays(batch.image_to_lidar, batch.images.shape[2:], x.shape[2:], offset=0.5)
        depths = self.position_range[0][1] * call_in_float32(self.depth, features.tokens / 4).sigmoid()
        return replace(features, centres=_convert_to_fractions(origins + depths * rays, self.centre_range)[..., :2])


def _compute_rays(
    image_to_lidar: Tensor, image_size: Sequence[int], shape: Sequence[int], offset: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Returns the origin and the direction per unit depth [B, V * h * w, 3] of the ray at `offset` in each cell."""
    v, u = (
        (torch.arange(count, device=image_to_lidar.device) + offset) * (side / count)
        for side, count in zip(image_size, shape, strict=True)
    )
    # Elementwise, since autocast would lower the precision of a matrix product.
    u_axis, v_axis, depth_axis, origins = image_to_lidar[:, :, None, None, :3].unbind(-1)
    rays = u_axis * u[:, None] + v_axis * v[:, None, None] + depth_axis
    return origins.expand_as(rays).flatten(1, 3), rays.flatten(1, 3)


def _convert_to_fractions(points: Tensor, bounds: Range) -> Tensor:
    axes = zip(points.unbind(-1), bounds, strict=True)
    return torch.stack([(values - low) / (high - low) for values, (low, high) in axes], -1)
