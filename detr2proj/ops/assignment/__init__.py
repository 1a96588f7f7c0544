"""Minimum-cost assignment: SciPy is the reference and the CPU path; on CUDA, Triton avoids a host synchronisation."""

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from ..backend import is_triton_usable


def solve_assignment(costs: Tensor, row_counts: Tensor) -> Tensor:
    """Returns each row's assigned column [..., N] for finite `costs` [..., N, Q], or -1 for an unmatched row.

    Only the first `row_counts` [...] rows of a problem are used. The row count may exceed the column count.
    """
    problems, row_counts = costs.flatten(0, -3), row_counts.expand(costs.shape[:-2]).flatten()
    return _solve_problems(problems, row_counts).view(costs.shape[:-1])


def solve_with_scipy(costs: Tensor, row_counts: Tensor) -> Tensor:
    columns = np.full(costs.shape[:2], -1)
    for problem, (matrix, row_count) in enumerate(zip(costs.cpu().numpy(), row_counts.tolist(), strict=True)):
        matched_rows, matched_columns = linear_sum_assignment(matrix[:row_count])
        columns[problem, matched_rows] = matched_columns
    return torch.from_numpy(columns).to(costs.device)


@torch.library.custom_op("detr2proj::solve_assignment", mutates_args=())
def _solve_problems(costs: Tensor, row_counts: Tensor) -> Tensor:
    if not is_triton_usable(costs.device):
        return solve_with_scipy(costs, row_counts)
    from . import gpu

    return gpu.solve_assignment(costs, row_counts)


@_solve_problems.register_fake
def _(costs: Tensor, row_counts: Tensor) -> Tensor:
    return costs.new_empty(costs.shape[:2], dtype=torch.int64)
