"""Detectron2's training and evaluation loop, set up for the DETR family."""
