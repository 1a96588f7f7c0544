"""Registers the built-in parts under the names that configs use."""

from . import attention, box3d, losses, necks, network, queries, segmentation  # noqa: F401
