"""Installs Detectron2, which has no PyPI release. This package imports neither it nor torch at module level."""

from .installer import install_detectron2, require_detectron2

__all__ = ["install_detectron2", "require_detectron2"]
