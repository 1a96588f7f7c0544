"""Data sets, annotation validation, DETR's augmentations and data loaders."""

from .mapper import DetrDatasetMapper
from .transforms import AUGMENTATION, Composition

__all__ = ["AUGMENTATION", "Composition", "DetrDatasetMapper"]
