"""Deformable sampling on the CPU, as parallel Numba kernels. Compiled on first use and cached on disk."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from numpy import float32
from numpy.typing import NDArray
from torch import Tensor

from . import simd

Floats = NDArray[float32]
Levels = NDArray[np.int64]  # [L, 3]: first token, height, width


@numba.njit(inline="always")
def _find_neighbours(coordinate: Any, size: Any) -> tuple[Any, Any, Any, Any, Any, Any]:
    """The two cells around a coordinate in (-1, size), whether each is on the map, and its weight."""
    floor = np.floor(coordinate)
    low, fraction = np.int64(floor), coordinate - floor
    low_in, high_in = float32(low >= 0), float32(low + 1 < size)
    return (
        max(low, 0),
        min(low + 1, size - 1),
        low_in,
        high_in,
        low_in - low_in * fraction,
        high_in * fraction,
    )


@numba.njit(inline="always")
def _convert_to_cell(location: Any, size: Any) -> Any:
    return location * float32(size) - float32(0.5)


@cache
def _compile_kernels(channels: int, points: int) -> tuple[Callable[..., None], Callable[..., None]]:
    """Arrays are flat; `sample` counts (image, query, head, level, point) in that order."""
    compiled = numba.njit(parallel=True, cache=True, fastmath={"contract"}, error_model="numpy")

    @compiled
    def forward(value: Floats, locations: Floats, weights: Floats, out: Floats, levels: Levels,
                batch: int, tokens: int, queries: int, heads: int) -> None:  # fmt: skip
        token_stride = heads * channels
        for row in numba.prange(batch * queries):
            image = np.int64(row) // queries
            for head in range(heads):
                slot = np.int64(row) * heads + head
                result = simd.create_zeros(channels)
                for level in range(len(levels)):
                    height, width = levels[level, 1], levels[level, 2]
                    origin = (image * tokens + levels[level, 0]) * token_stride + head * channels
                    for point in range(points):
                        sample = np.uint64((slot * len(levels) + level) * points + point)
                        x = _convert_to_cell(locations[sample + sample], width)
                        y = _convert_to_cell(locations[sample + sample + np.uint64(1)], height)
                        if not (-1 < x < width and -1 < y < height):  # also skips NaN
                            continue
                        x0, x1, _, _, wx0, wx1 = _find_neighbours(x, width)
                        y0, y1, _, _, wy0, wy1 = _find_neighbours(y, height)
                        top, bottom = origin + y0 * width * token_stride, origin + y1 * width * token_stride
                        upper = simd.load_vector(value, top + x0 * token_stride, channels) * wx0
                        upper = upper + simd.load_vector(value, top + x1 * token_stride, channels) * wx1
                        lower = simd.load_vector(value, bottom + x0 * token_stride, channels) * wx0
                        lower = lower + simd.load_vector(value, bottom + x1 * token_stride, channels) * wx1
                        result = result + (upper * wy0 + lower * wy1) * weights[sample]
                simd.store_vector(out, slot * channels, result)

    @compiled
    def backward(value: Floats, locations: Floats, weights: Floats, grad_out: Floats,
                 grad_value: Floats, grad_locations: Floats, grad_weights: Floats, levels: Levels,
                 batch: int, tokens: int, queries: int, heads: int) -> None:  # fmt: skip
        token_stride = heads * channels
        # One task processes a whole (image, head), so sums need no atomics and their order is deterministic.
        for task in numba.prange(batch * heads):
            image, head = np.int64(task) // heads, np.int64(task) % heads
            for query in range(queries):
                slot = (image * queries + query) * heads + head
                grad = simd.load_vector(grad_out, slot * channels, channels)
                for level in range(len(levels)):
                    height, width = levels[level, 1], levels[level, 2]
                    origin = (image * tokens + levels[level, 0]) * token_stride + head * channels
                    for point in range(points):
                        sample = (slot * len(levels) + level) * points + point
                        x, y = (
                            _convert_to_cell(locations[2 * sample], width),
                            _convert_to_cell(locations[2 * sample + 1], height),
                        )
                        if not (-1 < x < width and -1 < y < height):
                            continue
                        x0, x1, in_x0, in_x1, wx0, wx1 = _find_neighbours(x, width)
                        y0, y1, in_y0, in_y1, wy0, wy1 = _find_neighbours(y, height)
                        top, bottom = origin + y0 * width * token_stride, origin + y1 * width * token_stride
                        a, b, c, d = (
                            top + x0 * token_stride,
                            top + x1 * token_stride,
                            bottom + x0 * token_stride,
                            bottom + x1 * token_stride,
                        )
                        va, vb = simd.load_vector(value, a, channels), simd.load_vector(value, b, channels)
                        vc, vd = simd.load_vector(value, c, channels), simd.load_vector(value, d, channels)
                        upper, lower = va * wx0 + vb * wx1, vc * wx0 + vd * wx1
                        slope_x = (vb * wy0 + vd * wy1) * in_x1 - (va * wy0 + vc * wy1) * in_x0
                        slope_y = lower * in_y1 - upper * in_y0
                        weight = weights[sample]
                        grad_weights[sample] = simd.sum_lanes(grad * (upper * wy0 + lower * wy1))
                        grad_locations[2 * sample] = simd.sum_lanes(grad * slope_x) * weight * float32(width)
                        grad_locations[2 * sample + 1] = simd.sum_lanes(grad * slope_y) * weight * float32(height)
                        for offset, corner_weight in ((a, wx0 * wy0), (b, wx1 * wy0), (c, wx0 * wy1), (d, wx1 * wy1)):
                            accumulated = simd.load_vector(grad_value, offset, channels)
                            simd.store_vector(grad_value, offset, accumulated + grad * (corner_weight * weight))

    return forward, backward


@cache
def _start_threads() -> None:
    """Prefers OpenMP, whose threads PyTorch shares; a second thread pool would oversubscribe the cores."""
    threads = torch.get_num_threads()
    numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]  # type: ignore[attr-defined]
    numba.get_num_threads()
    torch.set_num_threads(threads)  # starting Numba's pool resets OpenMP's count


def _run_kernel(
    kernel: Callable[..., None], extents: Tensor, value: Tensor, locations: Tensor, *other_tensors: Tensor
) -> None:
    _start_threads()
    numba.set_num_threads(min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
    shapes = extents.flip(1).long().numpy()
    areas = shapes.prod(1)
    levels = np.column_stack([areas.cumsum() - areas, shapes])
    value = value.detach().view(torch.int16) if value.dtype == torch.bfloat16 else value.float()  # NumPy: no bfloat16
    tensors = (value, locations, *(tensor.float() for tensor in other_tensors))
    arrays = [tensor.detach().contiguous().view(-1).numpy() for tensor in tensors]
    kernel(*arrays, levels, *value.shape[:2], *locations.shape[1:3])


def forward(value: Tensor, extents: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    out = locations.new_empty(*locations.shape[:3], value.shape[-1])
    _run_kernel(_compile_kernels(value.shape[-1], weights.shape[-1])[0], extents, value, locations, weights, out)
    return out.to(value.dtype)


def backward(
    grad: Tensor, value: Tensor, extents: Tensor, locations: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    grads = [locations.new_zeros(tensor.shape) for tensor in (value, locations, weights)]
    _run_kernel(
        _compile_kernels(value.shape[-1], weights.shape[-1])[1], extents, value, locations, weights, grad, *grads
    )
    return grads[0].to(value.dtype), grads[1], grads[2].to(weights.dtype)
