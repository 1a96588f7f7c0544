"""Regional `torch.compile`: which runs use it, and the fallback for a region that cannot be compiled."""

import logging
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from types import FunctionType
from typing import Any, cast

import torch
from detectron2.config import CfgNode
from torch import Tensor, nn

from ...core.losses.criterion import Criterion
from ...core.losses.matcher import HungarianMatcher
from ...errors import UserError
from ...ops.backend import is_triton_usable
from ...ops.comparison import compute_probe_gradients, compute_relative_error, detach_tensors, list_tensors

logger = logging.getLogger(__name__)

MIN_PASSES_TO_COMPILE = 10_000  # an estimate: about 3 minutes of compilation, to save about 20 ms per pass
_RECOMPILE_LIMIT = 16  # per region; the blocks of a ResNet need up to 9 variants
_TOLERANCES = (0.05, 0.2)  # relative error of outputs and gradients; far above bfloat16 rounding error
_KNOWN_PACKAGES = {"detr2proj", "detectron2", "torch"}


def build_compiler(cfg: CfgNode, pass_count: int = 0) -> "RegionCompiler | None":
    """Returns a compiler, or None, according to MODEL.COMPILE and the expected `pass_count` of training passes."""
    setting, device = str(cfg.MODEL.COMPILE).lower(), torch.device(cfg.MODEL.DEVICE)
    if setting not in ("auto", "true", "false"):
        raise UserError(f"MODEL.COMPILE must be auto, True or False, not {cfg.MODEL.COMPILE!r}.")
    has_triton = is_triton_usable(device)  # Triton's self-test must run before any compiled region
    if setting == "auto":
        return RegionCompiler() if has_triton and pass_count >= MIN_PASSES_TO_COMPILE else None
    if setting == "true" and device.type == "cpu" and not has_cpp_compiler():
        raise UserError(
            "MODEL.COMPILE True needs a C++ compiler on the CPU, and none was found. "
            "Install g++, name another compiler in the CXX environment variable, or set MODEL.COMPILE False."
        )
    return RegionCompiler() if setting == "true" else None


def has_cpp_compiler() -> bool:
    from torch._inductor import config

    return any(name and shutil.which(name) for name in config.cpp.cxx)


def list_external_parts(*objects: Any) -> list[str]:
    """Returns the names of the classes, among `objects` and their submodules, that other packages define."""
    modules = [module for candidate in objects if isinstance(candidate, nn.Module) for module in candidate.modules()]
    containers = [
        container for container in (*objects, *modules) if isinstance(container, Criterion | HungarianMatcher)
    ]
    loss_parts = [part for container in containers for part in container.terms]
    loss_parts += [
        getattr(part, name, part) for part in (*containers, *loss_parts) for name in ("class_loss", "matcher")
    ]
    classes = {type(part) for part in (*modules, *loss_parts)}
    return sorted(
        part_class.__qualname__
        for part_class in classes
        if part_class.__module__.partition(".")[0] not in _KNOWN_PACKAGES
    )


class RegionCompiler:
    """Compiles each region on first use. See `core.regions`."""

    backend = "inductor"

    def __init__(self) -> None:
        self.compiled: dict[FunctionType, Callable[..., Any]] = {}
        self.failed: set[FunctionType] = set()

    def __call__(self, function: FunctionType, *arguments: Any, **options: Any) -> Any:
        from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException
        from torch._dynamo.utils import counters

        if function in self.failed:
            return function(*arguments, **options)
        compiled, graph_count = self._get_compiled_function(function), counters["stats"]["unique_graphs"]
        try:
            with _configure_compilation():
                result = compiled(*arguments, **options)
                is_new = counters["stats"]["unique_graphs"] > graph_count
                reason = _find_difference(compiled, function, arguments, options) if is_new else None
        except FailOnRecompileLimitHit:
            reason = f"it exceeded {_RECOMPILE_LIMIT} recompilations, because it depends on a changing Python value"
        except TorchDynamoException as error:
            reason = str(error).strip().partition("\n")[0]
        if reason is None:
            return result
        self.failed.add(function)
        parts = ", ".join(list_external_parts(*arguments)) or "built-in parts"
        logger.warning(f"{function.__qualname__} with {parts} cannot be compiled, and runs eagerly: {reason}")
        return function(*arguments, **options)

    def _get_compiled_function(self, function: FunctionType) -> Callable[..., Any]:
        if function not in self.compiled:
            # Dynamo counts variants per code object. With a copy, earlier models do not count against the limit.
            function_copy = FunctionType(
                function.__code__.replace(), function.__globals__, None, function.__defaults__, function.__closure__
            )
            self.compiled[function] = torch.compile(function_copy, fullgraph=True, backend=self.backend)
        return self.compiled[function]


def _find_difference(
    compiled: Callable[..., Any], function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]
) -> str | None:
    """Returns a description of any difference between the results of `compiled` and `function`, or None.

    Each new variant is checked, since Inductor has miscompiled dynamic shapes (in torch 2.11).
    A region that draws random numbers cannot be compared, because Inductor uses a different RNG.
    """
    arguments, options = detach_tensors((arguments, options), {})
    inputs = list(dict.fromkeys(list_tensors((arguments, options))))
    gpus = [device for device in {tensor.device for tensor in inputs} if device.type == "cuda"]

    def read_rng_states() -> Tensor:
        return torch.cat([torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus)])

    def evaluate_implementation(implementation: Callable[..., Any]) -> tuple[list[Tensor], list[Tensor]]:
        outputs = list_tensors(implementation(*arguments, **options))
        return outputs, compute_probe_gradients(outputs, inputs)

    # The hooks hide these calls from activation checkpointing, which counts the tensors that a block saves.
    with torch.random.fork_rng(gpus), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
        state = read_rng_states()
        actual, expected = evaluate_implementation(compiled), evaluate_implementation(function)
        if not torch.equal(state, read_rng_states()):
            return None
    for name, tolerance, *results in zip(("outputs", "gradients"), _TOLERANCES, actual, expected, strict=True):
        if (error := compute_relative_error(*results)) > tolerance:
            return f"the compiled {name} differ from the eager ones by {error:.0%}; the tolerance is {tolerance:.0%}"
    return None


def _configure_compilation() -> ExitStack:
    from torch import _dynamo, _functorch
    from torch.fx.experimental import _config

    stack, shape_config = ExitStack(), cast(Any, _config)
    stack.enter_context(_dynamo.config.patch(recompile_limit=_RECOMPILE_LIMIT, specialize_float=True))
    stack.enter_context(shape_config.patch(use_duck_shape=False))  # equal sizes may differ in later batches
    stack.enter_context(_functorch.config.patch(backward_pass_autocast="off"))  # backward runs outside autocast
    return stack
