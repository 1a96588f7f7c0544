#!/usr/bin/env python
"""Trains or evaluates a detector; see --help. Import your own parts and data sets here to register them."""

from detr2proj.cli import train

if __name__ == "__main__":
    train()
