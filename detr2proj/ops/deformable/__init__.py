"""Deformable sampling: one differentiable operator, with a kernel per device and no compile step."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from ..backend import is_triton_usable, needs_standard_operators
from . import reference


def sample_deformable(
    value: Tensor, shapes: Sequence[tuple[int, int]], locations: Tensor, weights: Tensor, extents: Tensor | None = None
) -> Tensor:
    """Returns each head's weighted sum of bilinear samples, [B, Q, H, C]. Points outside the map sample zero.

    value: [B, S, H, C], the levels' maps flattened row by row. shapes: (height, width) per level.
    locations: [B, Q, H, L, P, 2], as (x, y) fractions of each map. weights: [B, Q, H, L, P].
    extents: `shapes` as (width, height) [L, 2] on the device. If set, compiled code does not depend on `shapes`.
    """
    if not torch.compiler.is_compiling():
        _check_shapes(value, shapes, locations, weights)
    portable = needs_standard_operators() or locations.dtype != torch.float32
    if portable or not (value.is_cpu or is_triton_usable(value.device)):
        return reference.sample_levels(value, shapes, locations, weights)
    return sample_with_kernel(
        value, locations.new_tensor(shapes).flip(1) if extents is None else extents, locations, weights
    )


def _check_shapes(value: Tensor, shapes: Sequence[tuple[int, int]], locations: Tensor, weights: Tensor) -> None:
    """Validates the input shapes, since the kernels do no bounds checking."""
    batch, tokens, heads, _ = value.shape
    expected = (batch, weights.shape[1], heads, len(shapes), weights.shape[-1])
    cells = sum(height * width for height, width in shapes)
    if weights.shape != expected or locations.shape != (*expected, 2) or tokens != cells:
        raise ValueError(
            f"Shapes disagree: value {tuple(value.shape)}, levels {list(shapes)}, "
            f"locations {tuple(locations.shape)}, weights {tuple(weights.shape)}. "
            f"Expected {cells} tokens in value, locations {(*expected, 2)} and weights {expected}."
        )


def get_kernel_name(device: torch.device) -> str:
    return "Numba" if device.type == "cpu" else "Triton" if is_triton_usable(device) else "grid_sample"


def _import_kernel(device_type: str) -> Any:
    """Imports the kernel module lazily: models without deformable attention need neither Numba nor Triton."""
    return import_module(".cpu" if device_type == "cpu" else ".gpu", __name__)


@torch.library.custom_op("detr2proj::deformable_sample", mutates_args=())
def sample_with_kernel(value: Tensor, extents: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    return _import_kernel(value.device.type).forward(value, extents, locations, weights)


@torch.library.custom_op("detr2proj::deformable_sample_backward", mutates_args=())
def _compute_kernel_gradients(
    grad: Tensor, value: Tensor, extents: Tensor, locations: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    return _import_kernel(value.device.type).backward(grad, value, extents, locations, weights)


@sample_with_kernel.register_fake
def _(value: Tensor, extents: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    return value.new_empty(*locations.shape[:3], value.shape[-1])


@_compute_kernel_gradients.register_fake
def _(grad: Tensor, value: Tensor, extents: Tensor, locations: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in (value, locations, weights))


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _compute_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    grad_value, grad_locations, grad_weights = _compute_kernel_gradients(grad, *ctx.saved_tensors)
    return grad_value, None, grad_locations, grad_weights


sample_with_kernel.register_autograd(_compute_gradients, setup_context=_save_inputs)
