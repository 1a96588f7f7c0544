"""Conversions between [B, N, D] and the per-head layout of attention."""

from torch import Tensor


def split_heads(x: Tensor, heads: int) -> Tensor:
    """Reshapes `x` from [B, N, D] to [B, H, N, D / H], where H is `heads`."""
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)


def merge_heads(x: Tensor, gate: Tensor | None = None) -> Tensor:
    """Reshapes `x` from [B, H, Q, D / H] to [B, Q, D], and multiplies each head's output by `gate` [B, Q, H]."""
    x = x.transpose(1, 2)
    return (x if gate is None else x * gate[..., None]).flatten(2)


def build_key_mask(padding: Tensor | None) -> Tensor | None:
    """Reshapes `padding` [B, S] to a key mask for `compute_attention`."""
    return None if padding is None else padding[:, None, None]
