"""Compares a fast implementation's results with those of its reference implementation."""

import math
from collections.abc import Sequence
from dataclasses import is_dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map


def list_tensors(value: Any) -> list[Tensor]:
    """Returns the tensors in `value`, traversing containers, dataclasses and module parameters."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, nn.Module):
        return list(value.parameters())
    if is_dataclass(value):
        value = vars(value)
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return [tensor for child in children for tensor in list_tensors(child)]


def detach_tensors(value: Any, copies: dict[Tensor, Tensor]) -> Any:
    """Returns a copy of `value` whose tensors are autograd leaves. `copies` caches them, to preserve aliasing."""

    def detach_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Tensor) and not leaf.is_leaf:
            return copies.setdefault(leaf, leaf.detach().requires_grad_())
        if is_dataclass(leaf) and not isinstance(leaf, type) and list_tensors(leaf):
            return replace(leaf, **detach_tensors(vars(leaf), copies))
        return leaf

    return tree_map(detach_leaf, value) if any(not tensor.is_leaf for tensor in list_tensors(value)) else value


@torch.no_grad()
def compute_relative_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Returns norm(`actual` - `expected`) / norm(`expected`) over all tensors, or 0 if `expected` is not finite."""
    pairs = [(first.float(), second.float()) for first, second in zip(actual, expected, strict=True)]
    difference = math.hypot(*((first - second).norm().item() for first, second in pairs))
    scale = math.hypot(*(second.norm().item() for _, second in pairs))
    if not math.isfinite(scale):
        return 0.0
    return difference / max(scale, 1e-12) if math.isfinite(difference) else math.inf


def compute_probe_gradients(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """Returns the gradients of a deterministic weighted sum of `outputs` with respect to `inputs`. Uses no RNG."""
    outputs, inputs = ([tensor for tensor in tensors if tensor.requires_grad] for tensors in (outputs, inputs))
    if not (outputs and inputs):
        return []
    weights = [torch.arange(x.numel(), device=x.device).remainder(97).cos().view(x.shape).to(x) for x in outputs]
    with torch.autocast(outputs[0].device.type, enabled=False):
        return list(torch.autograd.grad(outputs, inputs, weights, materialize_grads=True))
