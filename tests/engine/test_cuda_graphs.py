"""GraphCache with CUDA graph capture mocked. tests/integration/test_gpu.py tests capture on a GPU."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from detr2proj.engine import cuda_graphs


@pytest.fixture
def simulation(monkeypatch):
    """A cache of a function that returns 2 * x and adds x's sum to `total`. A replay reads the captured input."""
    state = SimpleNamespace(total=torch.zeros(()), capturing=None, call_count=0, replay_factor=2)

    def double_input(x):
        state.call_count += 1
        if state.capturing is None:
            state.total += x.sum()
            return 2 * x
        output = torch.empty_like(x)
        state.capturing.replay = lambda: (output.copy_(state.replay_factor * x), state.total.add_(x.sum()))
        return output

    @contextmanager
    def capture_graph(graph, *_, **__):
        state.capturing = graph
        yield
        state.capturing = None

    for name in ("Stream", "stream", "current_stream", "device", "get_sync_debug_mode", "set_sync_debug_mode"):
        monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
    for name, value in {"graph": capture_graph, "CUDAGraph": SimpleNamespace, "graph_pool_handle": object}.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(torch.random, "fork_rng", lambda _: nullcontext())
    monkeypatch.setattr(cuda_graphs, "is_triton_usable", lambda _: True)
    state.cache = cuda_graphs.GraphCache(double_input, torch.nn.Linear(1, 1), capacity=3, state=[state.total])
    return state


def call_with_lengths(simulation, lengths):
    initial_total, inputs = simulation.total.clone(), [torch.rand(length) for length in lengths]
    outputs = [simulation.cache(x) for x in inputs]
    torch.testing.assert_close(outputs, [2 * x for x in inputs])
    torch.testing.assert_close(simulation.total - initial_total, torch.cat(inputs).sum())


def test_repeated_shapes_are_replayed(simulation):
    call_with_lengths(simulation, [5, 4, 5, 4])
    call_count = simulation.call_count
    call_with_lengths(simulation, [5, 4, 4, 5])
    assert simulation.call_count == call_count and len(simulation.cache.graphs) == 2


def test_larger_input_allocates_new_pool_within_capacity(simulation):
    call_with_lengths(simulation, [4, 4])
    pool = simulation.cache.pool
    call_with_lengths(simulation, [9, 9])
    assert simulation.cache.pool is not pool and len(simulation.cache.graphs) == 1
    call_with_lengths(simulation, [1, 2, 3, 4] * 3)
    assert len(simulation.cache.graphs) == 3


def test_replay_mismatch_disables_graphs(simulation):
    simulation.replay_factor = 3
    call_with_lengths(simulation, [4, 4, 4])
    assert not simulation.cache.capacity and not simulation.cache.graphs


def test_forward_hook_bypasses_graphs(simulation):
    simulation.cache.model.register_forward_hook(lambda *_: None)
    call_with_lengths(simulation, [4, 4, 4])
    assert simulation.call_count == 3 and not simulation.cache.graphs
