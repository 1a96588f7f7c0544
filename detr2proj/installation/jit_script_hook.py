"""An import hook that lets Detectron2 and fvcore load on torch 2.16 and later, which have no `torch.jit.script`.

`detr2proj install-detectron2` copies this file into site-packages, with a .pth file that calls `register_hook` as
Python starts. `torch.jit.script` is the identity function while one of `_MODULES` executes, and is otherwise absent.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

_MODULES = {"fvcore.nn.focal_loss", "detectron2.modeling.box_regression"}


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        from torch import jit

        if hasattr(jit, "script"):
            return super().exec_module(module)
        vars(jit)["script"] = lambda function: function
        try:
            return super().exec_module(module)
        finally:
            del vars(jit)["script"]


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _MODULES else None
        if spec is not None and spec.origin is not None:
            spec.loader = _Loader(name, spec.origin)
        return spec


def register_hook() -> None:
    sys.meta_path.insert(0, _Finder())
