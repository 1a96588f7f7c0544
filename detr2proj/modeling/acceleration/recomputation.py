"""Activation checkpointing: a block keeps only its input, and runs again in the backward pass."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ...core.decoder import DecoderLayer
from ...core.encoders.transformer import EncoderLayer
from ...core.regions import active_compiler, use_compiler

_SEQUENCES = (nn.Sequential, nn.ModuleList)


def recompute_activations(model: nn.Module) -> None:
    layers = [module for module in model.modules() if isinstance(module, EncoderLayer | DecoderLayer)]
    for module in (*_find_blocks(model.get_submodule("backbone")), *layers):
        module.forward = partial(_call_with_checkpoint, module)  # type: ignore[method-assign]


def _find_blocks(parent: nn.Module) -> list[nn.Module]:
    """Returns the innermost elements of Sequential or ModuleList containers that have several layers with weights."""
    blocks = []
    for child in parent.children():
        layer_count = sum(next(layer.parameters(), None) is not None for layer in child.children())
        is_element = isinstance(parent, _SEQUENCES) and not isinstance(child, _SEQUENCES)
        blocks += _find_blocks(child) or [child] * (is_element and layer_count > 1)
    return blocks


def _call_with_checkpoint(module: nn.Module, *inputs: Any, **options: Any) -> Any:
    compiler = active_compiler.get()  # the backward pass may run in another thread

    def forward(_: Tensor, *inputs: Any) -> Any:
        with use_compiler(compiler):
            return type(module).forward(module, *inputs, **options)

    # `checkpoint` restores the RNG state of its tensor arguments' devices, and does not traverse dataclasses.
    inputs = (next(module.parameters()), *inputs)
    return checkpoint(forward, *inputs, use_reentrant=False) if torch.is_grad_enabled() else forward(*inputs)
