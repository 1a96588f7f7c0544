"""Convolutions that are followed by a norm and an activation. Fixed batch statistics are folded into the kernel."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..ops.linear import apply_activation, apply_convolution


class BatchNorm(nn.Module):
    """Batch normalisation. If `frozen`, training uses and keeps the stored statistics, but still learns the affine."""

    running_mean: Tensor
    running_var: Tensor
    eps = 1e-5

    def __init__(self, channels: int, frozen: bool) -> None:
        super().__init__()
        self.frozen = frozen
        self.weight, self.bias = nn.Parameter(torch.ones(channels)), nn.Parameter(torch.zeros(channels))
        self.register_buffer("running_mean", torch.zeros(channels))
        self.register_buffer("running_var", torch.ones(channels))

    @property
    def is_affine(self) -> bool:
        """Returns whether the module is currently a fixed affine function, which `fold_batch_norm` can fold."""
        return self.frozen or not self.training

    def forward(self, x: Tensor) -> Tensor:
        statistics = self.running_mean.clone(), self.running_var.clone()
        x = F.batch_norm(x, *statistics, self.weight, self.bias, training=not self.is_affine, eps=self.eps)
        for stored, updated in zip((self.running_mean, self.running_var), statistics, strict=True):
            stored.copy_(updated.where(updated.isfinite(), stored))  # the trainer skips a step that is not finite
        return x


class ChannelNorm(nn.LayerNorm):
    """Layer normalisation of each cell of a map [B, channels, h, w]."""

    is_affine = False

    def __init__(self, channels: int, eps: float = 1e-6) -> None:
        super().__init__(channels, eps)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def build_norm(name: str, channels: int) -> BatchNorm | ChannelNorm:
    """Builds the norm "BN", "FrozenBN" or "LN"."""
    return ChannelNorm(channels) if name == "LN" else BatchNorm(channels, frozen=name == "FrozenBN")


def fold_batch_norm(kernel: Tensor, norm: Any) -> tuple[Tensor, Tensor]:
    """Returns the kernel and bias that equal `kernel` followed by `norm`, which is far cheaper than applying `norm`."""
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    return kernel * scale[:, None, None, None], torch.addcmul(norm.bias, norm.running_mean, scale, value=-1)


class ConvNorm(nn.Module):
    """Computes activation(norm(conv(x)) + residual). May overwrite `residual`."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel_size: int = 1,
        *,
        stride: int = 1,
        groups: int = 1,
        norm: str,
        activation: str = "silu",
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel_size, stride, kernel_size // 2, groups=groups, bias=False)
        self.conv.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.norm, self.activation = build_norm(norm, outputs), activation

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if self.norm.is_affine:
            kernel, bias = fold_batch_norm(self.conv.weight, self.norm)
            return apply_convolution(self.conv, x, kernel, bias, self.activation, residual)
        x = self.norm(self.conv(x))
        return apply_activation(x if residual is None else x + residual, self.activation)


class RepConv(nn.Module):
    """RepVGG's block: parallel 3x3 and 1x1 convolutions, which run as one while their norms are affine."""

    def __init__(self, channels: int, norm: str) -> None:
        super().__init__()
        self.conv3x3, self.conv1x1 = (
            ConvNorm(channels, channels, size, norm=norm, activation="none") for size in (3, 1)
        )

    def forward(self, x: Tensor) -> Tensor:
        if not self.conv3x3.norm.is_affine:
            return F.silu(self.conv3x3(x) + self.conv1x1(x))
        wide, narrow = (fold_batch_norm(branch.conv.weight, branch.norm) for branch in (self.conv3x3, self.conv1x1))
        return apply_convolution(
            self.conv3x3.conv, x, wide[0] + F.pad(narrow[0], (1, 1, 1, 1)), wide[1] + narrow[1], "silu"
        )
