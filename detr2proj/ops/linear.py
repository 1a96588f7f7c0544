"""Linear layers and convolutions with an optional activation, using the fastest backend for the device.

On the CPU that is oneDNN. PyTorch uses it for convolutions, but for linear layers uses MKL, which on AMD CPUs runs at
half the speed. Where no gradient is needed, oneDNN also applies the activation and the residual as it writes.
Nothing is cached, so weights may change at any time.
"""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .backend import is_eager_on_cpu

_ONEDNN = torch.backends.mkldnn.is_available()
CPU_HAS_BFLOAT16 = _ONEDNN and torch.ops.mkldnn._is_mkldnn_bf16_supported()
_FUSED_TYPES = {torch.float32, torch.bfloat16} if CPU_HAS_BFLOAT16 else {torch.float32}
_ROWS_FOR_FUSED, _ROWS_FOR_CONVOLUTION = 64, 512  # with fewer rows oneDNN's set-up costs more than it saves
_POINTWISE = ((0, 0), (1, 1), (1, 1), 1)  # padding, stride, dilation and groups
# Per activation: a function that may overwrite its input, and oneDNN's (name, scalars, algorithm).
_ACTIVATIONS: dict[str, tuple[Callable[[Tensor], Tensor], tuple[str, list[float], str]]] = {
    "none": (lambda x: x, ("none", [], "")),
    "relu": (torch.relu_, ("relu", [], "")),
    "silu": (F.silu, ("swish", [], "")),
    "gelu": (F.gelu, ("gelu", [], "none")),
}


def apply_activation(x: Tensor, activation: str) -> Tensor:
    """Applies "none", "relu", "silu" or "gelu". May overwrite `x`."""
    return _ACTIVATIONS[activation][0](x)


def _cast_for_fusion(*tensors: Tensor | None) -> list[Tensor | None] | None:
    """Casts `tensors` to the compute dtype. Returns None if oneDNN's inference-only operators cannot be used."""
    non_null_tensors = [tensor for tensor in tensors if tensor is not None]
    if not (_ONEDNN and is_eager_on_cpu(non_null_tensors[0])):
        return None
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in non_null_tensors):
        return None
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else non_null_tensors[0].dtype
    return [None if tensor is None else tensor.to(dtype) for tensor in tensors] if dtype in _FUSED_TYPES else None


def apply_linear(x: Tensor, weight: Tensor, bias: Tensor, activation: str = "none") -> Tensor:
    rows = x.shape[:-1].numel() if _ONEDNN and is_eager_on_cpu(x) else 0
    operands = _cast_for_fusion(x, weight, bias) if rows >= _ROWS_FOR_FUSED else None
    if operands and rows < _ROWS_FOR_CONVOLUTION:
        return torch.ops.mkldnn._linear_pointwise(*operands, *_ACTIVATIONS[activation][1])
    if rows < _ROWS_FOR_CONVOLUTION:
        out = F.linear(x, weight, bias)
        return out.relu() if activation == "relu" else apply_activation(out, activation)  # `out` may be a view
    # With many rows, oneDNN's 1x1 convolution is about a fifth faster than its matrix product.
    x, weight, bias = cast(list[Tensor], operands or [x, weight, bias])
    column, kernel = x.reshape(1, rows, 1, -1).permute(0, 3, 1, 2), weight[..., None, None]
    if operands:
        out = torch.ops.mkldnn._convolution_pointwise(column, kernel, bias, *_POINTWISE, *_ACTIVATIONS[activation][1])
    else:  # dilating a 1x1 kernel changes nothing, except that PyTorch then picks oneDNN on a single thread too
        out = F.conv2d(column, kernel, bias, dilation=2 if torch.get_num_threads() == 1 else 1)
        out = apply_activation(out, activation)
    return out.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


def apply_convolution(
    conv: nn.Conv2d, x: Tensor, weight: Tensor, bias: Tensor, activation: str = "none", residual: Tensor | None = None
) -> Tensor:
    """Returns activation(conv(x) + residual), with `conv`'s geometry only. May overwrite `residual`."""
    operands = _cast_for_fusion(x, weight, bias, residual)
    if operands is None:
        out = conv._conv_forward(x, weight, bias)
        return apply_activation(out if residual is None else out.add_(residual), activation)
    geometry, post_op = (conv.padding, conv.stride, conv.dilation, conv.groups), _ACTIVATIONS[activation][1]
    *inputs, accumulator = operands
    if accumulator is None:
        return torch.ops.mkldnn._convolution_pointwise(*inputs, *geometry, *post_op)
    return torch.ops.mkldnn._convolution_pointwise_.binary(accumulator, *inputs, *geometry, "add", 1.0, *post_op)
