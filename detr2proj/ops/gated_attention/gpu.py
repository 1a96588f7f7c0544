"""Gated attention as Triton kernels, which compute the weights and their gates one tile at a time."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

# Rows and columns of a tile, and warps per program.
LAUNCH_CONFIG = {"forward": (32, 64, 4), "backward": (64, 64, 4)}


@triton.jit
def _load_rows(
    base: tl.tensor, rows: tl.tensor, count: tl.tensor, width: tl.constexpr, block: tl.constexpr
) -> tl.tensor:
    channels = tl.arange(0, block)[None, :]
    return tl.load(base + rows[:, None] * width + channels, (rows[:, None] < count) & (channels < width), 0.0)


@triton.jit
def _add_rows(base: tl.tensor, rows: tl.tensor, count: tl.tensor, width: tl.constexpr, tile: tl.tensor) -> None:
    channels = tl.arange(0, tile.shape[1])[None, :]
    in_range = (rows[:, None] < count) & (channels < width)
    tl.atomic_add(base + rows[:, None] * width + channels, tile, in_range, sem="relaxed")


@triton.jit
def _compute_gate(
    relation: tl.tensor, mlp: tl.tensor, head: tl.tensor, heads: tl.constexpr, units: tl.constexpr
) -> tl.tensor:
    """Returns the gate of `head`. `mlp` concatenates the hidden weights and biases, and output weights and biases."""
    logit = tl.zeros_like(relation) + tl.load(mlp + (2 + heads) * units + head)
    for unit in tl.range(units, loop_unroll_factor=4):
        hidden = tl.maximum(tl.load(mlp + unit) * relation + tl.load(mlp + units + unit), 0.0)
        logit += tl.load(mlp + (2 + head) * units + unit) * hidden
    return tl.sigmoid(logit)


@triton.jit
def _draw_dropout_scale(seed: tl.tensor, matrix: tl.tensor, pairs: tl.tensor, dropout: tl.constexpr) -> tl.tensor:
    return tl.where(tl.rand(tl.load(seed) + (matrix << 32), pairs) >= dropout, 1 / (1 - dropout), 0.0)


@triton.jit
def forward_kernel(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    relations: tl.tensor,
    mlp: tl.tensor,
    seed: tl.tensor,
    output: tl.tensor,
    mass: tl.tensor,
    log_normaliser: tl.tensor,
    count: tl.tensor,
    heads: tl.constexpr,
    units: tl.constexpr,
    width: tl.constexpr,
    dropout: tl.constexpr,
    width_block: tl.constexpr,
    row_block: tl.constexpr,
    column_block: tl.constexpr,
) -> None:
    matrix = tl.program_id(1).to(tl.int64)  # image * heads + head
    base, rows = matrix * count * width, tl.program_id(0) * row_block + tl.arange(0, row_block)
    q = _load_rows(query + base, rows, count, width, width_block)
    maximum = tl.full((row_block,), float("-inf"), tl.float32)
    normaliser, gated_sum = tl.zeros_like(maximum), tl.zeros_like(maximum)
    result = tl.zeros((row_block, width_block), tl.float32)
    start = count * 0
    while start < count:
        columns = start + tl.arange(0, column_block)
        k = _load_rows(key + base, columns, count, width, width_block)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * width**-0.5
        scores = tl.where(columns[None, :] < count, scores, float("-inf"))
        new_maximum = tl.maximum(maximum, tl.max(scores, 1))
        rescale, weights = tl.exp(maximum - new_maximum), tl.exp(scores - new_maximum[:, None])
        normaliser = normaliser * rescale + tl.sum(weights, 1)

        pairs, in_range = rows[:, None] * count + columns[None, :], (rows[:, None] < count) & (columns[None, :] < count)
        relation = tl.load(relations + matrix // heads * count * count + pairs, in_range, 0.0)
        gate = _compute_gate(relation, mlp, matrix % heads, heads, units)
        weights *= tl.where(rows[:, None] == columns[None, :], 1.0, gate)
        gated_sum = gated_sum * rescale + tl.sum(weights, 1)
        if dropout > 0:
            weights *= _draw_dropout_scale(seed, matrix, pairs, dropout)
        v = _load_rows(value + base, columns, count, width, width_block)
        result = result * rescale[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        maximum = new_maximum
        start += column_block

    channels = tl.arange(0, width_block)[None, :]
    result = (result / normaliser[:, None]).to(output.dtype.element_ty)
    tl.store(output + base + rows[:, None] * width + channels, result, (rows[:, None] < count) & (channels < width))
    tl.store(mass + matrix * count + rows, gated_sum / normaliser, rows < count)
    tl.store(log_normaliser + matrix * count + rows, maximum + tl.log(normaliser), rows < count)


@triton.jit
def backward_kernel(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    relations: tl.tensor,
    mlp: tl.tensor,
    seed: tl.tensor,
    grad_output: tl.tensor,
    grad_mass: tl.tensor,
    delta: tl.tensor,
    log_normaliser: tl.tensor,
    grads: tl.tensor,  # float32 [3, B, H, Q, width], zeros
    moments: tl.tensor,  # [B, H, tiles, 2 * units + 1]
    count: tl.tensor,
    heads: tl.constexpr,
    units: tl.constexpr,
    width: tl.constexpr,
    dropout: tl.constexpr,
    width_block: tl.constexpr,
    row_block: tl.constexpr,
    column_block: tl.constexpr,
) -> None:
    """Computes the gradients, with one program per tile of the attention matrix."""
    matrix = tl.program_id(1).to(tl.int64)
    base, rows = matrix * count * width, tl.program_id(0) * row_block + tl.arange(0, row_block)
    columns = tl.program_id(2) * column_block + tl.arange(0, column_block)
    pairs, in_range = rows[:, None] * count + columns[None, :], (rows[:, None] < count) & (columns[None, :] < count)
    q = _load_rows(query + base, rows, count, width, width_block)
    k = _load_rows(key + base, columns, count, width, width_block)
    v = _load_rows(value + base, columns, count, width, width_block)
    grad = _load_rows(grad_output + base, rows, count, width, width_block)
    row_offsets = matrix * count + rows

    scores = tl.dot(q, tl.trans(k), input_precision="ieee") * width**-0.5
    scores -= tl.load(log_normaliser + row_offsets, rows < count, 0.0)[:, None]
    probabilities = tl.exp(tl.where(in_range, scores, float("-inf")))
    relation = tl.load(relations + matrix // heads * count * count + pairs, in_range, 0.0)
    gate = tl.where(rows[:, None] == columns[None, :], 1.0, _compute_gate(relation, mlp, matrix % heads, heads, units))
    gated_weights, grad_weights = probabilities * gate, tl.dot(grad, tl.trans(v), input_precision="ieee")
    if dropout > 0:
        dropout_scale = _draw_dropout_scale(seed, matrix, pairs, dropout)
        gated_weights, grad_weights = gated_weights * dropout_scale, grad_weights * dropout_scale
    grad_weights += tl.load(grad_mass + row_offsets, rows < count, 0.0)[:, None]
    grad_scores = probabilities * (gate * grad_weights - tl.load(delta + row_offsets, rows < count, 0.0)[:, None])
    grad_scores = (grad_scores * width**-0.5).to(q.dtype)

    stride = tl.num_programs(1).to(tl.int64) * count * width
    _add_rows(grads + base, rows, count, width, tl.dot(grad_scores, k, input_precision="ieee"))
    _add_rows(grads + stride + base, columns, count, width, tl.dot(tl.trans(grad_scores), q, input_precision="ieee"))
    grad_v = tl.dot(tl.trans(gated_weights.to(q.dtype)), grad, input_precision="ieee")
    _add_rows(grads + 2 * stride + base, columns, count, width, grad_v)

    grad_logit = probabilities * grad_weights * gate * (1 - gate)
    tile = (matrix * tl.num_programs(0) + tl.program_id(0)) * tl.num_programs(2) + tl.program_id(2)
    moments += tile * (2 * units + 1)
    tl.store(moments + 2 * units, tl.sum(grad_logit))
    for unit in range(units):
        active = tl.where(tl.load(mlp + unit) * relation + tl.load(mlp + units + unit) > 0, grad_logit, 0.0)
        tl.store(moments + unit, tl.sum(active))
        tl.store(moments + units + unit, tl.sum(active * relation))


def _launch_kernel(
    kernel: Any, grid: tuple[int, ...], inputs: list[Tensor], seed: Tensor | None, dropout: float, *tensors: Tensor
) -> None:
    _, heads, count, width = inputs[0].shape
    *blocks, warps = LAUNCH_CONFIG["forward" if kernel is forward_kernel else "backward"]
    mlp = torch.cat([weight.flatten() for weight in inputs[4:]])
    with torch.cuda.device_of(mlp):
        kernel[grid](
            *(tensor.contiguous() for tensor in inputs[:4]),
            *(mlp, seed, *(tensor.contiguous() for tensor in tensors), count),
            *(heads, len(inputs[4]), width, dropout, max(16, triton.next_power_of_2(width)), *blocks),
            num_warps=warps,
            enable_fp_fusion=True,  # Triton warns unless this option is set explicitly
        )


def forward(inputs: list[Tensor], seed: Tensor | None, dropout: float) -> tuple[Tensor, Tensor, Tensor]:
    query, relation = inputs[0], inputs[3]
    batch, heads, count, _ = query.shape
    results = query.new_empty(query.shape), relation.new_empty(query.shape[:3]), relation.new_empty(query.shape[:3])
    grid = (triton.cdiv(count, LAUNCH_CONFIG["forward"][0]), batch * heads)
    _launch_kernel(forward_kernel, grid, inputs, seed, dropout, *results)
    return results


def backward(
    grad_output: Tensor,
    grad_mass: Tensor,
    delta: Tensor,
    log_normaliser: Tensor,
    inputs: list[Tensor],
    seed: Tensor | None,
    dropout: float,
) -> tuple[Tensor, Tensor]:
    """Returns the query, key and value gradients, and the per-head sums from which the MLP gradients are computed."""
    batch, heads, count, _ = grad_output.shape
    row_tiles, column_tiles = (triton.cdiv(count, block) for block in LAUNCH_CONFIG["backward"][:2])
    grads = delta.new_zeros(3, *grad_output.shape)
    moments = delta.new_empty(batch, heads, row_tiles * column_tiles, 2 * len(inputs[4]) + 1)
    tensors = (grad_output, grad_mass, delta, log_normaliser, grads, moments)
    _launch_kernel(backward_kernel, (row_tiles, batch * heads, column_tiles), inputs, seed, dropout, *tensors)
    return grads, moments.sum((0, 2))
