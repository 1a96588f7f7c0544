"""Deformable sampling on CUDA, as Triton kernels. A program processes a block of queries of one image and head."""

import torch
import triton
import triton.language as tl
from torch import Tensor

# Queries and warps per program.
LAUNCH_CONFIG = {"forward": (32, 4), "backward": (32, 4)}


@triton.jit
def _find_neighbours(location: tl.tensor, size: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns the lower of the two cells around `location`, and the fractional distance from it."""
    cell = location * size - 0.5
    cell = tl.where((cell > -1) & (cell < size), cell, -2.0)  # out-of-range and NaN locations sample zero
    low = tl.floor(cell)
    return low.to(tl.int32), cell - low


@triton.jit(do_not_specialize=["tokens", "queries"])  # a new image size must not cause a compilation
def sample_kernel(
    value: tl.tensor,
    locations: tl.tensor,
    weights: tl.tensor,
    extents: tl.tensor,
    out: tl.tensor,  # the output or, in the backward pass, the output's gradient
    grad_value: tl.tensor,
    grad_locations: tl.tensor,
    grad_weights: tl.tensor,
    tokens: tl.tensor,
    queries: tl.tensor,
    heads: tl.constexpr,
    channels: tl.constexpr,
    levels: tl.constexpr,
    points: tl.constexpr,
    query_block: tl.constexpr,
    channel_block: tl.constexpr,
    backward: tl.constexpr,
) -> None:
    image, head = (tl.program_id(1) // heads).to(tl.int64), tl.program_id(1) % heads
    query, channel = tl.program_id(0) * query_block + tl.arange(0, query_block), tl.arange(0, channel_block)
    is_valid_query = query < queries
    tile = is_valid_query[:, None] & (channel < channels)[None, :]
    slot = (image * queries + query) * heads + head
    out_tile = out + slot[:, None] * channels + channel[None, :]
    if backward:
        grad = tl.load(out_tile, tile, 0.0).to(tl.float32)

    result = tl.zeros((query_block, channel_block), tl.float32)
    first_token = image * tokens
    for level in range(levels):
        width, height = tl.load(extents + 2 * level).to(tl.int32), tl.load(extents + 2 * level + 1).to(tl.int32)
        for point in range(points):
            sample = (slot * levels + level) * points + point
            weight = tl.load(weights + sample, is_valid_query, 0.0).to(tl.float32)
            left, fraction_x = _find_neighbours(tl.load(locations + 2 * sample, is_valid_query, 0.0), width)
            top, fraction_y = _find_neighbours(tl.load(locations + 2 * sample + 1, is_valid_query, 0.0), height)
            total = tl.zeros((query_block,), tl.float32)
            slope_x, slope_y = tl.zeros_like(total), tl.zeros_like(total)
            for dy in tl.static_range(2):
                for dx in tl.static_range(2):
                    x, y = left + dx, top + dy
                    weight_x, weight_y = fraction_x if dx else 1 - fraction_x, fraction_y if dy else 1 - fraction_y
                    inside = tile & ((x >= 0) & (x < width) & (y >= 0) & (y < height))[:, None]
                    offsets = (((first_token + y * width + x) * heads + head) * channels)[:, None] + channel[None, :]
                    cell = tl.load(value + offsets, inside, 0.0).to(tl.float32)
                    corner_weight = (weight * weight_x * weight_y)[:, None]
                    if backward:
                        tl.atomic_add(grad_value + offsets, grad * corner_weight, inside, sem="relaxed")
                        grad_dot_value = tl.sum(grad * cell, 1)
                        total += grad_dot_value * weight_x * weight_y
                        slope_x += grad_dot_value * weight_y * (2 * dx - 1)
                        slope_y += grad_dot_value * weight_x * (2 * dy - 1)
                    else:
                        result += cell * corner_weight
            if backward:
                tl.store(grad_weights + sample, total, is_valid_query)
                tl.store(grad_locations + 2 * sample, slope_x * weight * width, is_valid_query)
                tl.store(grad_locations + 2 * sample + 1, slope_y * weight * height, is_valid_query)
        first_token += height * width
    if not backward:
        tl.store(out_tile, result.to(out.dtype.element_ty), tile)


def _launch_kernel(
    value: Tensor, extents: Tensor, locations: Tensor, weights: Tensor, out: Tensor, *grads: Tensor
) -> None:
    batch, tokens, heads, channels = value.shape
    _, queries, _, levels, points = weights.shape
    inputs = [tensor.contiguous() for tensor in (value, locations, weights, extents)]
    query_block, warps = LAUNCH_CONFIG["backward" if grads else "forward"]
    with torch.cuda.device_of(value):
        sample_kernel[triton.cdiv(queries, query_block), batch * heads](
            *(*inputs, out.contiguous(), *(grads or [None] * 3)),
            *(tokens, queries, heads, channels, levels, points),
            *(query_block, triton.next_power_of_2(channels), bool(grads)),
            num_warps=warps,
            enable_fp_fusion=True,  # Triton warns unless this option is set explicitly
        )


def forward(value: Tensor, extents: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    out = value.new_empty(*locations.shape[:3], value.shape[-1])
    _launch_kernel(value, extents, locations, weights, out)
    return out


def backward(
    grad: Tensor, value: Tensor, extents: Tensor, locations: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    grads = [locations.new_zeros(tensor.shape) for tensor in (value, locations, weights)]  # summed in float32
    _launch_kernel(value, extents, locations, weights, grad, *grads)
    return grads[0].to(value.dtype), grads[1], grads[2].to(weights.dtype)
