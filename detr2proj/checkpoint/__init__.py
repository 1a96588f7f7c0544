"""Reads and converts all supported weight formats, and writes checkpoints atomically."""

from .checkpointer import DetrCheckpointer
from .loading import load_detector
from .weights import Weights, read_detector, read_weights

__all__ = ["DetrCheckpointer", "Weights", "load_detector", "read_detector", "read_weights"]
