"""Stores all gradients in one flat buffer, with fixed addresses for CUDA graphs and a single all-reduce."""

from collections.abc import Iterable

import torch
from torch import Tensor

_ALIGNMENT = 32  # elements; vectorised kernels need aligned tensors


class GradientBuffer:
    """Makes each parameter's `grad` a view of `flat`, with the parameter's strides."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self.parameters = [parameter for parameter in parameters if parameter.requires_grad]
        sizes = [parameter.numel() + -parameter.numel() % _ALIGNMENT for parameter in self.parameters]
        self.flat = self.parameters[0].new_zeros(sum(sizes))
        self.views = [
            chunk.as_strided(parameter.shape, parameter.stride())
            for chunk, parameter in zip(self.flat.split(sizes), self.parameters, strict=True)
        ]
        self._attach_views()

    def accumulate(self, loss: Tensor) -> None:
        """Adds the gradient of `loss` to `flat`. Autograd's accumulation would launch one kernel per parameter."""
        for parameter in self.parameters:
            parameter.grad = None
        try:
            loss.backward()
            pairs = zip(self.views, (parameter.grad for parameter in self.parameters), strict=True)
            views, grads = zip(*((view, grad) for view, grad in pairs if grad is not None), strict=True)
            torch._foreach_add_(views, grads)
        finally:
            self._attach_views()

    def clip_norm(self, max_norm: float) -> Tensor:
        """Clips the gradient norm to `max_norm`, and returns the norm before clipping.

        Norms are computed per parameter, because one float32 sum over `flat` would lose precision on the CPU.
        """
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(self.views)))
        self.flat.mul_((max_norm / (norm + 1e-6)).clamp(max=1))
        return norm

    def _attach_views(self) -> None:
        for parameter, view in zip(self.parameters, self.views, strict=True):
            parameter.grad = view
