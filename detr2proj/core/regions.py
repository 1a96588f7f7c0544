"""Marks the functions that are compiled separately. Layers that share a function share its compiled code."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, cast

import torch

from .structures import Features

Compiler = Callable[..., Any]  # (function, *arguments) -> the function's result

active_compiler: ContextVar[Compiler | None] = ContextVar("active_compiler", default=None)


@contextmanager
def use_compiler(compiler: Compiler | None) -> Iterator[None]:
    token = active_compiler.set(compiler)
    try:
        yield
    finally:
        active_compiler.reset(token)


def compile_region[Function: Callable[..., Any]](**image_axes: tuple[int, ...]) -> Callable[[Function], Function]:
    """Decorates a function, which is then called through the active compiler, if there is one.

    image_axes: per tensor parameter, the axes whose length depends on the image size. `Features` needs no entry.
    These axes are dynamic from the first compilation. Any other axis is static until its length first changes.
    """

    def decorate_function(function: Function) -> Function:
        signature = inspect.signature(function)

        @wraps(function)
        def dispatch_call(*arguments: Any, **options: Any) -> Any:
            if torch.compiler.is_compiling() or (compiler := active_compiler.get()) is None:
                return function(*arguments, **options)
            for name, value in signature.bind(*arguments, **options).arguments.items():
                _mark_image_axes(value, image_axes.get(name, ()))
            return compiler(function, *arguments, **options)

        return cast(Function, dispatch_call)

    return decorate_function


def _mark_image_axes(value: Any, axes: tuple[int, ...]) -> None:
    if isinstance(value, Features):
        encodings = () if value.axes is None else (value.axes.rows, value.axes.columns)
        for tensor in (value.tokens, value.position, value.padding, value.centres, *encodings):
            _mark_image_axes(tensor, (1,))
    elif isinstance(value, torch.Tensor) and axes:
        torch._dynamo.maybe_mark_dynamic(value, list(axes))
