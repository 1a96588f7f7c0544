"""The DETR family and EASE-DETR as one Detectron2 project."""

from importlib import import_module
from typing import Any

from .installation import require_detectron2

__version__ = "0.2.0"

# Resolved on first use, so that `detr2proj.core` can be imported without Detectron2.
_MODULE_BY_NAME = {
    "add_detr_config": "config",
    "load_config": "config_loader",
    "train": "api",
    "evaluate": "api",
    "RunResult": "api",
    "DetrCheckpointer": "checkpoint",
    "Predictor": "inference.predictor",
    "UserError": "errors",
    "TrainingInterrupted": "errors",
}
__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if _MODULE_BY_NAME[name] != "errors":
        require_detectron2()
    return getattr(import_module(f".{_MODULE_BY_NAME[name]}", __name__), name)
