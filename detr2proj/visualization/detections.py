"""Draws detections with Detectron2's Visualizer."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from detectron2.data.catalog import Metadata
from detectron2.structures import Instances
from detectron2.utils.colormap import colormap
from PIL import Image
from torch import Tensor

from ..core.masks.panoptic import PanopticSegmentation
from ..errors import UserError
from .fonts import apply_font_fallback

try:
    from detectron2.utils.visualizer import Visualizer
except ImportError as error:
    raise UserError(f"Detectron2's Visualizer needs OpenCV ({error}). Install opencv-python-headless.") from error

_MAX_IMAGE_SIDE = 2048
_MASK_ALPHA = 0.5


class LiteralVisualizer(Visualizer):
    """Draws labels verbatim, with font fallback for non-Latin characters."""

    def draw_text(self, *args: Any, **kwargs: Any) -> Any:
        output = super().draw_text(*args, **kwargs)
        apply_font_fallback(output.ax.texts[-1])
        return output

    def draw_box(self, *args: Any, **kwargs: Any) -> Any:
        return super().draw_box(*args, **kwargs | {"alpha": 1.0})  # the default alpha has too little contrast


def draw_detections(
    pixels: np.ndarray,
    instances: Instances,
    class_names: Sequence[str],
    panoptic_seg: PanopticSegmentation | None = None,
) -> np.ndarray:
    """Returns RGB `pixels` with `instances` and any stuff segments drawn, downscaled to `_MAX_IMAGE_SIDE`.

    Each class has a fixed colour.
    """
    scale = min(1, _MAX_IMAGE_SIDE / max(pixels.shape))
    height, width = (max(1, round(side * scale)) for side in pixels.shape[:2])
    if scale < 1:
        pixels = np.asarray(Image.fromarray(pixels).resize((width, height), Image.Resampling.BILINEAR))
    # Only the first 36 colours are used, because the later colours are dark.
    visualizer, colours = LiteralVisualizer(pixels, Metadata()), colormap(rgb=True, maximum=1)[:36]

    def resize_mask(mask: Tensor) -> np.ndarray:
        return np.array(Image.fromarray(mask.numpy()).resize((width, height), Image.Resampling.NEAREST))

    segment_ids, segments = panoptic_seg or (Tensor(), [])
    for segment in (segment for segment in segments if not segment["isthing"]):
        mask, label = resize_mask(segment_ids == segment["id"]), segment["category_id"]
        visualizer.draw_binary_mask(mask, colours[label % len(colours)], text=class_names[label], alpha=_MASK_ALPHA)
    classes = instances.pred_classes.tolist()
    labels = [class_names[index] for index in classes]
    if instances.has("scores"):
        labels = [f"{label} {score:.0%}" for label, score in zip(labels, instances.scores.tolist(), strict=True)]
    boxes = instances.pred_boxes.clone()
    boxes.scale(scale, scale)
    boxes.clip(pixels.shape[:2])
    instance_colours = [colours[index % len(colours)] for index in classes]
    if instances.has("pred_masks") and len(instances):
        overlay = np.zeros((height, width, 4), np.float32)  # Detectron2's outlines would fill a mask's holes
        for index in boxes.area().argsort(descending=True).tolist():
            overlay[resize_mask(instances.pred_masks[index])] = (*instance_colours[index], _MASK_ALPHA)
        visualizer.output.ax.imshow(overlay, extent=(0, width, height, 0), interpolation="nearest")
    return visualizer.overlay_instances(boxes=boxes, labels=labels, assigned_colors=instance_colours).get_image()
