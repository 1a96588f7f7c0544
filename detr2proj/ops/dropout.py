"""Fast, memory-efficient dropout."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from .backend import is_eager_on_cpu


def apply_dropout(x: Tensor, probability: float) -> Tensor:
    """Applies dropout to `x`. On the CPU, uses a NumPy RNG seeded from PyTorch, since `F.dropout`'s is 10x slower."""
    if not (0 < probability < 1 and is_eager_on_cpu(x)):
        return F.dropout(x, probability) if probability else x
    bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(x.numel() // 4 + 1)
    samples = torch.from_numpy(bits.view(np.int16)[: x.numel()]).view(x.shape)
    return _MaskedScale.apply(
        x, (samples >= round(probability * 2**16) - 2**15).view(torch.uint8), 1 / (1 - probability)
    )


class _MaskedScale(torch.autograd.Function):
    """Computes x * keep_mask * scale, and saves the mask as bytes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, keep_mask: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(keep_mask)
        ctx.scale = scale
        return keep_mask.to(x.dtype).mul_(x).mul_(scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.saved_tensors[0].to(grad.dtype).mul_(grad).mul_(ctx.scale), None, None


class ReluDropout(torch.autograd.Function):
    """Computes dropout(relu(x)). The backward pass derives the mask from the output, so no mask is saved."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, probability: float) -> Tensor:
        out = apply_dropout(x, probability).relu_()
        ctx.save_for_backward(out)
        ctx.keep_probability = 1 - probability
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return torch.ops.aten.threshold_backward(grad, *ctx.saved_tensors, 0).div_(ctx.keep_probability), None
