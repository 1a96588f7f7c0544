"""Applies a row-wise function in chunks that fit the CPU cache."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .backend import is_eager_on_cpu

_CPU_ROWS = 2048


def apply_in_chunks(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Returns `function(*tensors)` for `tensors` of shape [B, N, ...]. `function` must process rows independently.

    On the CPU, `function` is called on one block of rows at a time, so that temporary tensors stay in the cache.
    """
    if not is_eager_on_cpu(tensors[0]) or tensors[0].shape[:2].numel() <= _CPU_ROWS:
        return function(*tensors)
    count = math.ceil(tensors[0].shape[:2].numel() / _CPU_ROWS)
    blocks = zip(*(tensor.chunk(count, 1) for tensor in tensors), strict=True)
    return torch.cat([function(*(part.contiguous() for part in block)) for block in blocks], 1)
