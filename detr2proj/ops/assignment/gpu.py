"""Assignment by shortest augmenting paths (Jonker and Volgenant), as a Triton kernel with one program per problem.

The shorter side of a cost matrix is called the sources, and the longer side the sinks. The state of the sinks is in
global memory, so a problem may have any size. A barrier separates each write from other threads' accesses to it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

SINK_BLOCK = 1024


@triton.jit(do_not_specialize=["row_capacity", "column_count", "capacity"])
def assignment_kernel(
    costs: tl.tensor,  # [problems, row_capacity, column_count]
    row_counts: tl.tensor,
    float_state: tl.tensor,  # float64 [problems, 2, capacity], zeros
    index_state: tl.tensor,  # int32 [problems, 4, capacity], filled with -1
    row_capacity: tl.tensor,
    column_count: tl.tensor,
    capacity: tl.tensor,
    sink_block: tl.constexpr,
) -> None:
    problem = tl.program_id(0).to(tl.int64)
    row_count = tl.minimum(tl.load(row_counts + problem).to(tl.int32), row_capacity)
    costs += problem * row_capacity * column_count
    duals, distances = float_state + problem * 2 * capacity, float_state + (problem * 2 + 1) * capacity
    indices = index_state + problem * 4 * capacity  # each row's column, then each column's row
    predecessors, visited_by = indices + 2 * capacity, indices + 3 * capacity

    transposed = row_count > column_count
    source_count, sink_count = tl.minimum(row_count, column_count), tl.maximum(row_count, column_count)
    source_stride, sink_stride = tl.where(transposed, 1, column_count), tl.where(transposed, column_count, 1)
    sink_by_source, source_by_sink = (
        indices + tl.where(transposed, capacity, 0),
        indices + tl.where(transposed, 0, capacity),
    )

    root = source_count * 0
    while root < source_count:
        # Dijkstra's search from `root`, until it reaches an unassigned sink.
        source, sink = root, root * 0 - 1
        path_length = tl.zeros((), tl.float64)
        while source >= 0:
            source_costs = costs + source * source_stride
            # An assigned edge has reduced cost 0, which gives its source's dual. The root's dual is 0.
            assigned_cost = tl.load(source_costs + sink * sink_stride, sink >= 0, 0.0).to(tl.float64)
            offset = path_length - assigned_cost + tl.load(duals + sink, sink >= 0, 0.0)
            path_length, nearest, start = tl.full((), float("inf"), tl.float64), root * 0, root * 0
            while start < sink_count:
                sinks = start + tl.arange(0, sink_block)
                in_range = sinks < sink_count
                is_open = in_range & (tl.load(visited_by + sinks, in_range, 0) != root)
                distance = tl.load(distances + sinks, is_open, float("inf"))
                distance = tl.where(sink >= 0, distance, float("inf"))  # discards the previous search's distances
                cost = tl.load(source_costs + sinks * sink_stride, is_open, 0.0).to(tl.float64)
                candidate = offset + cost - tl.load(duals + sinks, is_open, 0.0)
                improved = is_open & (candidate < distance)
                tl.store(distances + sinks, candidate, improved)
                tl.store(predecessors + sinks, source, improved)
                minimum, index = tl.min(tl.where(improved, candidate, distance), 0, return_indices=True)
                nearest = tl.where(minimum < path_length, start + index, nearest)
                path_length = tl.minimum(minimum, path_length)
                start += sink_block
            sink = nearest
            source = tl.load(source_by_sink + sink)
            tl.debug_barrier()
            tl.store(visited_by + sink, root)
            tl.debug_barrier()

        start = root * 0
        while start < sink_count:
            sinks = start + tl.arange(0, sink_block)
            visited = tl.load(visited_by + sinks, sinks < sink_count, -1) == root
            slack = path_length - tl.load(distances + sinks, visited, 0.0)
            tl.store(duals + sinks, tl.load(duals + sinks, visited, 0.0) - slack, visited)
            start += sink_block

        # Inverts the edges of the augmenting path. The path ends at `root`, which has no sink yet.
        while sink >= 0:
            source = tl.load(predecessors + sink)
            previous_sink = tl.load(sink_by_source + source)
            tl.debug_barrier()
            tl.store(source_by_sink + sink, source)
            tl.store(sink_by_source + source, sink)
            sink = previous_sink
        tl.debug_barrier()
        root += 1


def solve_assignment(costs: Tensor, row_counts: Tensor) -> Tensor:
    """Returns each row's column or -1, [problems, N], for `costs` [problems, N, Q] and `row_counts` [problems]."""
    problem_count, row_capacity, column_count = costs.shape
    capacity = max(row_capacity, column_count)
    float_state = costs.new_zeros(problem_count, 2, capacity, dtype=torch.float64)
    index_state = costs.new_full((problem_count, 4, capacity), -1, dtype=torch.int32)
    with torch.cuda.device_of(costs):
        assignment_kernel[(problem_count,)](
            *(costs.contiguous(), row_counts.contiguous(), float_state, index_state),
            *(row_capacity, column_count, capacity, SINK_BLOCK),
            num_warps=8,
            enable_fp_fusion=True,  # Triton warns unless this option is set explicitly
        )
    return index_state[:, 0, :row_capacity].long().contiguous()
