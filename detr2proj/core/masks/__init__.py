"""Mask heads, and the conversion of their logits to instance masks and panoptic segments."""
