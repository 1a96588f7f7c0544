"""Draws a grid of sample images from a data set, with the annotations that training uses."""

from pathlib import Path

import numpy as np
import torch
from detectron2.data import transforms as T
from detectron2.structures import Boxes, Instances
from matplotlib.figure import Figure

from ..data.dataset import DetectionDataset
from ..data.images import read_image
from ..data.masks import transform_masks
from .detections import draw_detections
from .figure_grid import draw_image_grid


def draw_samples(dataset: DetectionDataset, title: str, apply_exif: bool, count: int = 9) -> Figure:
    images = []
    for index in np.unique(np.linspace(0, len(dataset) - 1, count).round().astype(int)):
        pixels, (height, width) = read_image(dataset.files[index], 480, apply_exif)
        object_slice = slice(*dataset.starts[index : index + 2])
        top_left, size = (torch.from_numpy(dataset.boxes[object_slice]) * len(pixels) / height).split(2, 1)
        boxes, classes = (
            Boxes(torch.cat([top_left, top_left + size], 1)),
            torch.from_numpy(dataset.labels[object_slice]),
        )
        objects = Instances(pixels.shape[:2], pred_boxes=boxes, pred_classes=classes)
        if dataset.masks is not None:
            resize = T.ResizeTransform(height, width, *pixels.shape[:2])
            objects.pred_masks = torch.from_numpy(transform_masks(dataset[index], resize, pixels.shape[:2]))
        images.append((Path(dataset.files[index]).name, draw_detections(pixels, objects, dataset.class_names)))
    return draw_image_grid(images, title)
