"""Basic layers shared by all parts."""

from itertools import pairwise
from typing import Self

import torch
from torch import Tensor, nn

from ..ops.backend import is_tracing_graph
from ..ops.dropout import ReluDropout, apply_dropout
from ..ops.linear import apply_linear


class Linear(nn.Linear):
    """`nn.Linear`, with optional Xavier weights, and faster on the CPU."""

    def __init__(self, inputs: int, outputs: int, xavier_gain: float = 0, zero_bias: bool = False) -> None:
        super().__init__(inputs, outputs)
        if xavier_gain:
            nn.init.xavier_uniform_(self.weight, xavier_gain)
        if zero_bias:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor, activation: str = "none") -> Tensor:
        return apply_linear(x, self.weight, self.bias, activation)


class MLP(nn.Module):
    """Linear layers with the given `widths`, and ReLU between them."""

    def __init__(self, *widths: int, xavier: bool = False) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Linear(a, b, xavier_gain=xavier) for a, b in pairwise(widths))

    @property
    def last(self) -> Linear:
        return list(self.layers)[-1]  # type: ignore[return-value]

    def zero_last_layer(self) -> Self:
        nn.init.zeros_(self.last.weight)
        nn.init.zeros_(self.last.bias)
        return self

    def forward(self, x: Tensor) -> Tensor:
        for index, layer in enumerate(self.layers):
            x = layer(x, "relu" if index < len(self.layers) - 1 else "none")
        return x


class FeedForward(nn.Module):
    def __init__(
        self, dim: int, hidden_dim: int, dropout: float = 0.0, xavier: bool = True, activation: str = "relu"
    ) -> None:
        super().__init__()
        self.expand = Linear(dim, hidden_dim, xavier_gain=xavier)
        self.dropout, self.activation = dropout, activation
        self.contract = Linear(hidden_dim, dim, xavier_gain=xavier)

    def forward(self, x: Tensor) -> Tensor:
        if self.training and self.dropout and self.activation == "relu" and not is_tracing_graph():
            return self.contract(ReluDropout.apply(self.expand(x), self.dropout))
        return self.contract(apply_dropout(self.expand(x, self.activation), self.dropout * self.training))


class AddNorm(nn.LayerNorm):
    """The residual connection of every sublayer: LN(x + dropout(update))."""

    def __init__(self, dim: int, dropout: float = 0.0) -> None:
        super().__init__(dim)
        self.dropout = dropout

    def forward(self, x: Tensor, update: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(x + apply_dropout(update, self.dropout * self.training))


class GatedNorm(AddNorm):
    """D-FINE's residual connection: LN(g1 * x + g2 * dropout(update)), with gates that are computed from both."""

    def __init__(self, dim: int, dropout: float = 0.0) -> None:
        super().__init__(dim, dropout)
        self.gate = Linear(2 * dim, 2 * dim, zero_bias=True)
        nn.init.zeros_(self.gate.weight)

    def forward(self, x: Tensor, update: Tensor) -> Tensor:  # type: ignore[override]
        update = apply_dropout(update, self.dropout * self.training)
        input_gate, update_gate = self.gate(torch.cat([x, update], -1)).sigmoid().chunk(2, -1)
        return nn.LayerNorm.forward(self, input_gate * x + update_gate * update)


def call_in_float32(module: nn.Module, x: Tensor) -> Tensor:
    """Calls `module(x)` in float32 even under autocast, since bfloat16 lacks pixel-level precision."""
    if x.is_meta or not torch.is_autocast_enabled(x.device.type):
        return module(x)
    with torch.autocast(x.device.type, enabled=False):
        return module(x.float())


def create_embedding_table(rows: int, dim: int, xavier: bool = False) -> nn.Parameter:
    """Creates a learned [rows, dim] table, initialised from N(0, 1) unless `xavier` is set."""
    values = torch.empty(rows, dim)
    return nn.Parameter(nn.init.xavier_uniform_(values) if xavier else nn.init.normal_(values))


def create_device_tensor(values: object, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Copies host `values` to a tensor on `device` without synchronising."""
    return torch.as_tensor(values, dtype=dtype).to(device, non_blocking=True)


def gather_rows(values: Tensor, indices: Tensor) -> Tensor:
    """Gathers along the last axis of `indices`. The trailing axes of `values` are kept."""
    trailing_shape = values.shape[indices.ndim :]
    expanded = indices.reshape(*indices.shape, *[1] * len(trailing_shape)).expand(*indices.shape, *trailing_shape)
    return values.gather(indices.ndim - 1, expanded)


def build_kaiming_convolution(in_channels: int, out_channels: int, kernel_size: int, bias: bool = True) -> nn.Conv2d:
    """Returns a size-preserving convolution with Kaiming-uniform weights (a = 1) and, if `bias`, a zero bias."""
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=bias)
    nn.init.kaiming_uniform_(conv.weight, a=1)
    if conv.bias is not None:
        nn.init.zeros_(conv.bias)
    return conv
