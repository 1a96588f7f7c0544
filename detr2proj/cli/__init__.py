"""The command-line interface. Only this package parses flags, configures the allocator or exits the process."""

from .entry_point import main, train

__all__ = ["main", "train"]
