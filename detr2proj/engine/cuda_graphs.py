"""Replays a function as a CUDA graph, one per combination of input shapes."""

import logging
import pickle
import random
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np
import torch
from detectron2.utils import events
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ..errors import UserError
from ..garbage_collection import pause_garbage_collection
from ..modeling.acceleration.compilation import list_external_parts
from ..modeling.tasks.collate import copy_to_device
from ..ops.backend import is_triton_usable
from ..ops.comparison import compute_relative_error, list_tensors

logger = logging.getLogger(__name__)

_REPLAY_TOLERANCE = 0.05  # atomic sums make any two calls differ by rounding
_MAX_INPUT_BYTES = 2 << 30  # each graph keeps a copy of its inputs, and target masks are large
_LOCK = threading.RLock()  # threads share a graph's buffers, and PyTorch captures one graph at a time


@dataclass(frozen=True)
class _Graph:
    graph: torch.cuda.CUDAGraph
    inputs: list[Any]  # the leaves of the arguments that the graph reads
    outputs: Any


class GraphCache:
    """Calls `function`, which runs `model`, with its tensor arguments copied to the model's device.

    On CUDA, the first call with given shapes runs eagerly, which compiles and loads the kernels. The second call is
    captured, and later calls are replayed. The graphs share one memory pool, since only one runs at a time. At most
    `capacity` graphs are captured; 0 disables capturing.
    """

    def __init__(
        self, function: Callable[..., Any], model: nn.Module, capacity: int, state: Sequence[Tensor] = ()
    ) -> None:
        """Initialises an empty cache. `state` lists the tensors that `function` updates in place."""
        self.state = state
        self.function, self.model, self.modules = function, model, list(model.modules())
        self.graphs: dict[tuple[Any, ...], _Graph] = {}
        # per thread, because each thread has separate library handles
        self.warm_keys: set[tuple[int, tuple[Any, ...]]] = set()
        self.capacity = capacity if capacity and is_triton_usable(self.device) else 0
        self.lock = _LOCK if self.capacity else nullcontext()
        self.stream = torch.cuda.Stream(self.device) if self.capacity else None
        self.pool: Any = None
        self.pool_input_size = 0

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    def __call__(self, *arguments: Any) -> Any:
        # A replay would skip hooks, and would read casts that the caller's autocast has since freed.
        if not self.capacity or torch.is_autocast_enabled("cuda") or self._has_hooks():
            return self.function(*copy_to_device(arguments, self.device))
        leaves = tree_leaves(arguments)
        key = tuple((leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves)
        key += (torch.is_inference_mode_enabled(), next(self.model.parameters()).data_ptr())
        with self.lock, torch.cuda.device(self.device):
            thread_key = (threading.get_ident(), key)
            if thread_key in self.warm_keys and key not in self.graphs and self._has_capacity():
                self._capture(key, arguments)
            self.warm_keys.add(thread_key)
            if (graph := self.graphs.get(key)) is None:
                return self._run_on_capture_stream(copy_to_device(arguments, self.device))
            for destination, source in zip(graph.inputs, leaves, strict=True):
                if isinstance(source, Tensor):
                    destination.copy_(source, non_blocking=True)
            graph.graph.replay()
            return tree_map_only(Tensor, Tensor.clone, graph.outputs)  # the next replay may overwrite the outputs

    def _run_on_capture_stream(self, arguments: tuple[Any, ...]) -> Any:
        """Calls `function` on the capture stream, since autograd nodes and library workspaces are bound to a stream."""
        assert self.stream is not None
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            outputs = self.function(*arguments)
        torch.cuda.current_stream().wait_stream(self.stream)
        return outputs

    def _has_capacity(self) -> bool:
        inputs = list_tensors([graph.inputs for graph in self.graphs.values()])
        return len(self.graphs) < self.capacity and sum(tensor.nbytes for tensor in inputs) < _MAX_INPUT_BYTES

    def _has_hooks(self) -> bool:
        return any(module._forward_hooks or module._forward_pre_hooks for module in self.modules)

    def _capture(self, key: tuple[Any, ...], arguments: tuple[Any, ...]) -> None:
        # Smaller inputs reuse a pool's segments. Larger inputs would add segments, so they start a new pool.
        if (input_size := sum(tensor.numel() for tensor in list_tensors(arguments))) > self.pool_input_size:
            self.graphs.clear()
            self.pool, self.pool_input_size = torch.cuda.graph_pool_handle(), input_size
        inputs = tree_map_only(Tensor, lambda tensor: tensor.to(self.device, copy=True), arguments)
        graph, parts = torch.cuda.CUDAGraph(), list_external_parts(self.model)
        try:
            # "thread_local": the loader's and NCCL's threads keep calling CUDA meanwhile.
            with (
                pause_garbage_collection(),  # destroying another graph would invalidate the capture
                torch.cuda.stream(torch.cuda.current_stream()),  # a failed capture does not restore the stream
                torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"),
                forbid_host_state(self.model) if parts else nullcontext(),
                _forbid_synchronisation(),
            ):
                outputs = self.function(*inputs)
            if not self.graphs:
                self._check_replay(graph, inputs, outputs)
        except (RuntimeError, AssertionError) as error:  # an error unrelated to capture recurs in the uncaptured call
            reason = str(error).strip().partition("\n")[0]
            if "previous error during capture" in reason:  # PyTorch's generator and allocator are still capturing
                raise UserError(
                    f"Capturing a CUDA graph failed: {error.__context__ or reason}\nSet MODEL.CUDA_GRAPHS False."
                ) from error
            logger.warning(f"The model with {', '.join(parts) or 'built-in parts'} runs without CUDA graphs: {reason}")
            self.capacity = 0
            self.graphs.clear()
        else:
            self.graphs[key] = _Graph(graph, tree_leaves(inputs), outputs)

    def _check_replay(self, graph: torch.cuda.CUDAGraph, inputs: tuple[Any, ...], outputs: Any) -> None:
        """Raises `RuntimeError` if a replay of `graph` differs from an uncaptured call on `inputs`.

        Restores `state`, the model's buffers and the RNG state.
        """

        def replay_graph() -> Any:
            graph.replay()
            return outputs

        results, mutable_tensors = [], [*self.state, *self.model.buffers()]
        for call in (replay_graph, lambda: self._run_on_capture_stream(inputs)):
            saved = [tensor.clone() for tensor in mutable_tensors]
            with torch.random.fork_rng([self.device]):
                results.append([tensor.clone() for tensor in (*list_tensors(call()), *self.state)])
            torch._foreach_copy_(mutable_tensors, saved)
        error = max(compute_relative_error([actual], [expected]) for actual, expected in zip(*results, strict=True))
        if error > _REPLAY_TOLERANCE:
            raise RuntimeError(
                f"a replay differs from an uncaptured call by {error:.0%}; the tolerance is {_REPLAY_TOLERANCE:.0%}"
            )


@contextmanager
def _forbid_synchronisation() -> Iterator[None]:
    """Raises on a synchronising call before it reaches CUDA, where it would make the capture unrecoverable."""
    previous = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # PyTorch warns that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous)


@contextmanager
def forbid_host_state(model: nn.Module) -> Iterator[None]:
    """Raises if the `with` block uses host state that a replay cannot update: event storage, RNGs or counters."""

    def read_state() -> dict[str, Any]:
        generators = (random.getstate(), np.random.get_state(), torch.get_rng_state().numpy())
        return {"a host random generator": pickle.dumps(generators)} | {
            f"{type(module).__qualname__}.{attribute} in '{path}'": value
            for path, module in model.named_modules()
            for attribute, value in vars(module).items()
            if isinstance(value, int | float)
        }

    initial_state = read_state()
    with mock.patch.object(events, "_CURRENT_STORAGE_STACK", []):  # get_event_storage() then raises
        yield
    if changed := [name for name, value in read_state().items() if initial_state.get(name) != value]:
        raise RuntimeError(f"each call changes {changed[0]}")
