"""Installed as `detectron2._C`, in place of the compiled extension."""

from typing import NoReturn


class MissingExtensionError(AttributeError):
    """An `AttributeError`, so that `hasattr` and module inspection keep working."""


def __getattr__(name: str) -> NoReturn:
    raise MissingExtensionError(
        f"detectron2._C.{name} needs Detectron2's compiled extension, which `detr2proj install-detectron2` omits. "
        "For deformable convolution or rotated boxes, run `pip uninstall detectron2` and install a full build from "
        "source or from conda-forge. For COCOEvaluator, pass use_fast_impl=False."
    )
