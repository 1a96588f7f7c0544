"""Mask DINO's mask head: each mask logit is the dot product of a query embedding and a pixel embedding."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..layers import MLP, Linear, build_kaiming_convolution
from ..regions import compile_region
from ..structures import Features
from .sampling import sample_points

_BOX_MARGIN = 1.15  # `BoxPrior` crops each mask to its box scaled by this factor, plus one cell
_BACKGROUND_LOGIT = -20.0


def _build_conv_norm(in_channels: int, dim: int, kernel_size: int) -> nn.Sequential:
    conv = build_kaiming_convolution(in_channels, dim, kernel_size, bias=False)
    return nn.Sequential(OrderedDict(conv=conv, norm=nn.GroupNorm(32, dim)))


class BoxPrior(nn.Module):
    """Adds a quadratic in box-relative coordinates to the logits and, in inference, crops each mask to its box.

    The query predicts the coefficients, initialised to the box's inscribed ellipse. A dot product alone needs long
    training to separate objects of identical appearance.
    """

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.coefficients = Linear(dim, 5)
        nn.init.zeros_(self.coefficients.weight)
        self.coefficients.bias.data.copy_(torch.tensor([2.0, 0, -2, 0, -2]))

    def forward(self, logits: Tensor, hidden: Tensor, boxes: Tensor) -> Tensor:
        coefficients, boxes = self.coefficients(hidden)[..., None], boxes.detach()[..., None]
        terms, is_outside = [], []
        for axis, size in enumerate((logits.shape[3], logits.shape[2])):
            offset = (torch.arange(size, device=logits.device) + 0.5) / size - boxes[:, :, axis]
            radius = boxes[:, :, axis + 2] / 2 + 1e-6
            u = (offset / radius).clamp(-1.5, 1.5)
            terms.append(u * (coefficients[:, :, 2 * axis + 1] + u * coefficients[:, :, 2 * axis + 2]))
            is_outside.append(offset.abs() > _BOX_MARGIN * radius + 1 / size)
        logits = logits + (coefficients[:, :, 0] + terms[0])[:, :, None] + terms[1][..., None]
        if self.training:
            return logits
        return logits.masked_fill(is_outside[0][:, :, None] | is_outside[1][..., None], _BACKGROUND_LOGIT)


class DotProductHead(nn.Module):
    """Fuses one backbone map, of `in_channels` channels, with the encoder's finest level."""

    def __init__(self, *, dim: int, in_channels: int, box_prior: bool = False) -> None:
        super().__init__()
        self.needs = frozenset({"mask_task", "mask_loss", *["canvas_boxes"] * box_prior})
        self.provides = frozenset({"masks", "box_prior" if box_prior else "point_sampling"})
        self.adapter, self.fusion = _build_conv_norm(in_channels, dim, 1), _build_conv_norm(dim, dim, 3)
        self.output = build_kaiming_convolution(dim, dim, 1)
        self.embed = MLP(dim, dim, dim, dim)
        self.box_prior = BoxPrior(dim) if box_prior else None

    def forward(self, maps: Sequence[Tensor], projected: Features, encoded: Features) -> "DotProductDecoder":
        memory = encoded.get_level(encoded.tokens, 0).contiguous().permute(0, 3, 1, 2)
        return DotProductDecoder(self, self._embed_pixels(maps[0], memory))

    @compile_region(x=(2, 3), memory=(2, 3))
    def _embed_pixels(self, x: Tensor, memory: Tensor) -> Tensor:
        x = self.adapter(x) + F.interpolate(memory, x.shape[2:], mode="bilinear")
        return self.output(self.fusion(x).relu()).float()


class DotProductDecoder(NamedTuple):
    head: DotProductHead
    pixels: Tensor  # [B, D, h, w]

    def compute_logits(self, hidden: Tensor, boxes: Tensor) -> Tensor:
        logits = (self.head.embed(hidden) @ self.pixels.flatten(2)).unflatten(2, self.pixels.shape[2:])
        return logits if self.head.box_prior is None else self.head.box_prior(logits, hidden, boxes)

    def sample_logits(self, hidden: Tensor, points: Tensor) -> Tensor:
        """Returns mask logits [..., B, M, P] for `hidden` [..., B, M, D] at `points` [B, P, 2].

        Bilinear sampling commutes with the dot product, so only the pixel embeddings are sampled.
        """
        return torch.einsum("...bmd,bdp->...bmp", self.head.embed(hidden), sample_points(self.pixels, points))
