"""Backbones, which register themselves with Detectron2."""
