"""Runs each Triton kernel once against its reference implementation, on the GPU that will use it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .assignment import gpu as assignment_kernel
from .assignment import solve_with_scipy
from .comparison import compute_probe_gradients, compute_relative_error
from .deformable import reference, sample_with_kernel
from .gated_attention import RelationGate, compute_fused_attention

_TOLERANCE = 1e-3


def check_kernels(device: torch.device) -> None:
    """Raises if a kernel cannot run, or differs from its reference implementation, which runs on the CPU."""
    generator = torch.Generator().manual_seed(0)

    def draw_uniform(*shape: int) -> Tensor:
        return 1.4 * torch.rand(shape, generator=generator) - 0.2

    costs, row_counts = draw_uniform(3, 24, 20), torch.tensor([0, 7, 24])
    columns = assignment_kernel.solve_assignment(costs.to(device), row_counts.to(device))
    if not torch.equal(columns.cpu(), solve_with_scipy(costs, row_counts)):
        raise RuntimeError("the assignment kernel differs from SciPy")

    shapes, extents = [(5, 7)] * 4, torch.tensor([[7.0, 5.0]] * 4).to(device)
    _compare_with_reference(
        "sampling",
        lambda value, *points: sample_with_kernel(value, extents, *points),
        lambda value, *points: reference.sample_levels(value, shapes, *points),
        [draw_uniform(1, 140, 8, 32), draw_uniform(1, 20, 8, 4, 4, 2), draw_uniform(1, 20, 8, 4, 4)],
        device,
    )

    relation = draw_uniform(1, 70, 70)
    _compare_with_reference(
        "gated attention",
        lambda q, k, v, *mlp: compute_fused_attention(q, k, v, RelationGate(relation.to(device), mlp), 0.0)[0],
        lambda q, k, v, *mlp: ((q @ k.mT / 32**0.5).softmax(-1) * RelationGate(relation, mlp)(slice(None))) @ v,
        [
            *draw_uniform(3, 1, 8, 70, 32),
            draw_uniform(16, 1),
            draw_uniform(16) - 0.5,
            draw_uniform(8, 16) - 0.5,
            draw_uniform(8),
        ],
        device,
    )


def _compare_with_reference(
    name: str,
    kernel: Callable[..., Any],
    reference_function: Callable[..., Any],
    inputs: Sequence[Tensor],
    device: torch.device,
) -> None:
    results = []
    for function, target_device in ((kernel, device), (reference_function, torch.device("cpu"))):
        leaves = [tensor.to(target_device, copy=True).requires_grad_() for tensor in inputs]
        output = function(*leaves)
        results.append([tensor.cpu() for tensor in (output, *compute_probe_gradients([output], leaves))])
    error = max(compute_relative_error([actual], [expected]) for actual, expected in zip(*results, strict=True))
    if error > _TOLERANCE:
        raise RuntimeError(
            f"the {name} kernel differs from its reference implementation by {error:.2g}; "
            f"the tolerance is {_TOLERANCE:g}"
        )
