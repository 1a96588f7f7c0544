"""Generates a synthetic data set of shapes on noisy backgrounds, so the demo and tests need no download."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

_ANGLES = np.linspace(0, 2 * np.pi, 60, endpoint=False)
_UNIT_CIRCLE = np.stack([np.sin(_ANGLES), -np.cos(_ANGLES)], 1)
_OUTLINES = {
    "ellipse": _UNIT_CIRCLE,
    "rectangle": np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]),
    "triangle": _UNIT_CIRCLE[::20],
    "star": _UNIT_CIRCLE[::6] * np.tile([1, 0.4], 5)[:, None],
    "diamond": _UNIT_CIRCLE[::15],
    "funnel": -_UNIT_CIRCLE[::20],
    "pentagon": _UNIT_CIRCLE[::12],
    "hourglass": np.array([[-5, -5], [5, -5], [1, 0], [5, 5], [-5, 5], [-1, 0]]),
    "bow tie": np.array([[-5, -5], [-5, 5], [0, 1], [5, 5], [5, -5], [0, -1]]),
    "tee": np.array([[0, 0], [3, 0], [3, 1], [2, 1], [2, 3], [1, 3], [1, 1], [0, 1]]),
    "cup": np.array([[0, 0], [1, 0], [1, 2], [2, 2], [2, 0], [3, 0], [3, 3], [0, 3]]),
    "sun": _UNIT_CIRCLE[::3] * np.tile([1, 0.65], 10)[:, None],
}  # every outline is left-right symmetric, so a horizontal flip preserves the class


class SceneConfig(NamedTuple):
    class_count: int = 4
    object_count_range: tuple[int, int] = (3, 8)  # objects sampled per image, before overlapping ones are rejected
    size_range: tuple[float, float] = (0.14, 0.34)  # as fractions of the image's short side
    min_distance: float = 0.8  # minimum normalised distance between box centres; 1 allows no overlap


EASY_SCENES = SceneConfig()
HARD_SCENES = SceneConfig(class_count=12, object_count_range=(4, 12), size_range=(0.09, 0.5), min_distance=0.5)


def write_shapes(
    path: Path, count: int, seed: int, size: tuple[int, int] = (360, 480), scenes: SceneConfig = EASY_SCENES
) -> Path:
    """Writes the COCO file `path` and `count` images of `size` (height, width) to `path.parent / "images"`."""
    rng = np.random.default_rng(seed)
    (path.parent / "images").mkdir(parents=True, exist_ok=True)
    images = []
    annotations: list[dict[str, Any]] = []
    for image_id in range(1, count + 1):
        image, objects = _draw_scene(rng, *size, scenes)
        name = f"{path.stem}_{image_id:04}.jpg"
        image.save(path.parent / "images" / name, quality=90)
        images.append(dict(id=image_id, file_name=name, height=size[0], width=size[1]))
        for category, box, polygon in objects:
            ids = dict(id=len(annotations) + 1, image_id=image_id, category_id=category)
            annotations.append(ids | dict(bbox=box, area=box[2] * box[3], iscrowd=0, segmentation=[polygon]))
    categories = [dict(id=id_, name=name) for id_, name in enumerate(_OUTLINES, 1) if id_ <= scenes.class_count]
    path.write_text(json.dumps(dict(info={}, images=images, annotations=annotations, categories=categories)))
    return path


def _draw_scene(
    rng: np.random.Generator, height: int, width: int, scenes: SceneConfig
) -> tuple[Image.Image, list[tuple[int, list[int], list[float]]]]:
    background = Image.fromarray(rng.integers(20, 110, (6, 8, 3), dtype=np.uint8))
    image = background.resize((width, height), Image.Resampling.BICUBIC)
    draw, outlines = ImageDraw.Draw(image), list(_OUTLINES.values())
    objects: list[tuple[int, list[int], list[float]]] = []
    min_log_size, max_log_size = np.log(scenes.size_range)
    sizes = np.exp(rng.uniform(min_log_size, max_log_size, rng.integers(*scenes.object_count_range, endpoint=True)))
    for size in sorted(sizes, reverse=True):  # small objects are drawn last, so they stay visible
        extent = (min(height, width) * size * rng.uniform(0.8, 1.25, 2)).round()
        corner = rng.integers(0, np.array([width, height]) - extent.astype(int))
        existing_boxes = np.reshape([box for _, box, _ in objects], (-1, 4))
        distances = abs(2 * (corner - existing_boxes[:, :2]) + extent - existing_boxes[:, 2:]) / (
            extent + existing_boxes[:, 2:]
        )
        if (distances < scenes.min_distance).all(1).any():
            continue  # the box overlaps an existing box too much
        class_index = int(rng.integers(scenes.class_count))
        points = corner + extent * (outlines[class_index] - outlines[class_index].min(0)) / np.ptp(
            outlines[class_index], axis=0
        )
        draw.polygon(points.flatten().tolist(), fill=tuple(rng.integers(120, 256, 3).tolist()), outline="black")
        objects.append((class_index + 1, [*map(int, corner), *map(int, extent)], points.ravel().round(1).tolist()))
    return image, objects
