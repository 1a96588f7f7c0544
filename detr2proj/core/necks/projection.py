"""Projects the backbone's feature maps to the transformer's tokens."""

from collections import OrderedDict
from collections.abc import Sequence

from torch import Tensor, nn

from ..layers import create_embedding_table
from ..position import AxisPosition, ImagePosition
from ..structures import Batch, Features
from .tokens import flatten_levels


def _build_projection(channels: int, dim: int, norm: bool, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(channels, dim, 1) if stride == 1 else nn.Conv2d(channels, dim, 3, stride, padding=1)
    layers: OrderedDict[str, nn.Module] = OrderedDict(conv=conv)
    if norm:
        nn.init.xavier_uniform_(conv.weight)
        nn.init.zeros_(conv.bias)  # type: ignore[arg-type]
        layers["norm"] = nn.GroupNorm(32, dim)
    return nn.Sequential(layers)


class ProjectionNeck(nn.Module):
    """Projects each map to `dim` channels, and downsamples the last map by 2 until there are `num_levels` levels."""

    def __init__(
        self,
        *,
        in_channels: Sequence[int],
        dim: int,
        num_levels: int,
        norm: bool,
        position: ImagePosition,
        axes: AxisPosition | None = None,
        masks_padding: bool = True,
    ) -> None:
        super().__init__()
        extra_inputs = [in_channels[-1], *[dim] * num_levels][: num_levels - len(in_channels)]
        self.projections = nn.ModuleList(
            [_build_projection(channels, dim, norm) for channels in in_channels]
            + [_build_projection(channels, dim, norm, stride=2) for channels in extra_inputs]
        )
        self.level_embedding = create_embedding_table(num_levels, dim) if num_levels > 1 else None
        self.position, self.axes, self.masks_padding = position, axes, masks_padding

    def forward(self, maps: Sequence[Tensor], batch: Batch) -> Features:
        """Projects and flattens `maps`, each of shape [B, channels, h, w] and ordered finest first."""
        padding = batch.padding if self.masks_padding else None
        levels = [project(x) for project, x in zip(self.projections, maps, strict=False)]
        coarsest = maps[-1]
        for project in list(self.projections)[len(maps) :]:
            levels.append(coarsest := project(coarsest))
        return flatten_levels(levels, padding, self.position, self.axes, self.level_embedding)
