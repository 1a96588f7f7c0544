"""Scaled dot-product attention over heads, with optional gates from a decoder plug-in."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from .backend import is_eager_on_cpu, is_triton_usable, needs_standard_operators
from .dropout import apply_dropout
from .gated_attention import RelationGate, compute_fused_attention

_CPU_BLOCK_SIZE = 2**19  # attention weights per block, so that a block fits in the CPU cache


@dataclass(frozen=True)
class PairGate:
    """Multiplies self-attention weights among the first `count` queries, which attend to no other queries.

    `rows` is a function, so that attention can compute [B, H, count, count] a few rows at a time.
    """

    count: int
    rows: Callable[[slice], Tensor]  # -> [B, H, rows, count]
    renormalise: bool = False  # rescale each query's gated weights to sum to 1


def compute_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    blocked: Tensor | None = None,
    dropout: float = 0.0,
    gate: PairGate | None = None,
) -> Tensor:
    """Returns softmax(query @ key.T / sqrt(width)) @ value for inputs of shape [B, H, N, width].

    `blocked` must broadcast to the attention weights.
    """
    if gate is None and dropout and is_eager_on_cpu(query):
        # No fused CPU kernel supports dropout, and the dropout of PyTorch's fallback is slow.
        scores = (query * query.shape[-1] ** -0.5) @ key.transpose(2, 3)
        if blocked is not None:
            scores = scores + torch.where(blocked, -torch.inf, 0.0)
        return apply_dropout(scores.softmax(-1), dropout) @ value
    if gate is None:
        allowed = None if blocked is None else ~blocked
        return F.scaled_dot_product_attention(query, key, value, allowed, dropout)

    count = gate.count
    main = query[:, :, :count], key[:, :, :count], value[:, :, :count]
    fused = isinstance(gate.rows, RelationGate) and not needs_standard_operators() and is_triton_usable(query.device)
    outputs = (_compute_fused_blocks if fused else _compute_gated_blocks)(*main, gate, dropout)
    if query.shape[2] > count:
        other_rows_mask = None if blocked is None else blocked[count:]
        outputs.append(compute_attention(query[:, :, count:], key, value, other_rows_mask, dropout))
    return torch.cat(outputs, 2)


def _renormalise_output(output: Tensor, mass: Tensor) -> Tensor:
    return (output / mass[..., None].clamp(min=1e-6)).to(output.dtype)


def _compute_fused_blocks(query: Tensor, key: Tensor, value: Tensor, gate: PairGate, dropout: float) -> list[Tensor]:
    assert isinstance(gate.rows, RelationGate)
    output, mass = compute_fused_attention(query, key, value, gate.rows, dropout)
    return [_renormalise_output(output, mass) if gate.renormalise else output]


def _compute_gated_blocks(query: Tensor, key: Tensor, value: Tensor, gate: PairGate, dropout: float) -> list[Tensor]:
    """Computes gated attention with standard operators (the reference), and returns the output in blocks of rows."""
    count = gate.count
    keys, values = key.transpose(2, 3).contiguous() * key.shape[-1] ** -0.5, value.contiguous()

    def compute_rows(query: Tensor, rows: slice) -> Tensor:
        weights = (query[:, :, rows] @ keys).softmax(-1) * gate.rows(rows)
        output = apply_dropout(weights, dropout) @ values
        return _renormalise_output(output, weights.sum(-1)) if gate.renormalise else output

    if not is_eager_on_cpu(query):
        return [compute_rows(query, slice(0, count))]
    weights_per_row = query.shape[0] * query.shape[1] * count
    step = max(1, _CPU_BLOCK_SIZE // weights_per_row)
    # Like fused attention, save no large weight matrices for the backward pass: recompute them.
    recompute = torch.is_grad_enabled() and weights_per_row * count > 2 * _CPU_BLOCK_SIZE
    compute_block = partial(checkpoint, compute_rows, use_reentrant=False) if recompute else compute_rows
    return [compute_block(query, slice(start, min(start + step, count))) for start in range(0, count, step)]
