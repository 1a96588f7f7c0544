"""Selects the implementation of an operator."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch
from torch import Tensor


@torch.compiler.assume_constant_result  # torch 2.11's compiler evaluates a traced `is_exporting()` as True
def needs_standard_operators() -> bool:
    return torch.compiler.is_exporting()


@torch.compiler.assume_constant_result
def is_triton_usable(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    return _probe_triton(torch.device("cuda", torch.cuda.current_device()) if device.index is None else device)


@cache
def _probe_triton(device: torch.device) -> bool:
    """Returns whether the Triton kernels pass their self-test on `device`.

    Triton may be missing, may not support the GPU, or may find no C compiler for its launcher.
    """
    try:
        from .self_test import check_kernels

        # A new thread has none of the caller's modes: autocast, no_grad, or activation checkpointing's hooks.
        with ThreadPoolExecutor(1) as executor:
            executor.submit(check_kernels, device).result()
    except Exception as error:  # these failures have no common base class
        warnings.warn(f"Triton cannot run on {device}, so slower PyTorch operators are used: {error!r}", stacklevel=1)
        return False
    return True


def is_tracing_graph() -> bool:
    """Returns whether a graph is being traced. Traced code must support any input size with standard operators."""
    return torch.compiler.is_compiling()


def is_eager_on_cpu(x: Tensor) -> bool:
    return x.is_cpu and not is_tracing_graph()
