"""Draws 3D boxes in each camera's image and from above, and writes a sample's detections."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.structures import Instances
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from ..data.images import read_image
from ..data.multi_view.geometry import BOX_FACES, compute_corners, transform_points
from ..outputs import find_unused_paths
from .fonts import apply_font_fallback

# The twelve edges of a box, and a cross on its front face.
_EDGES = np.array([*{tuple(sorted(face[[i, i - 1]])) for face in BOX_FACES for i in range(4)}, (4, 7), (5, 6)])
_PANEL_ORDER = (2, 0, 1, 5, 3, 4)  # nuScenes' cameras from left to right: the front row, then the rear row
_NEAR_DEPTH = 0.1


def project_edges(corners: np.ndarray, lidar_to_image: np.ndarray) -> np.ndarray:
    """Returns the edges [N, edges, 2, 2] of boxes in pixels, cut at the near plane. Edges behind it are NaN."""
    ends = transform_points(lidar_to_image, corners)[:, _EDGES]
    other_ends, depths = ends[:, :, ::-1], ends[..., 2:]
    with np.errstate(divide="ignore", invalid="ignore"):
        cut_ends = ends + (other_ends - ends) * (_NEAR_DEPTH - depths) / (other_ends[..., 2:] - depths)
        ends = np.where(depths < _NEAR_DEPTH, cut_ends, ends)
        return np.where(depths.max(2, keepdims=True) < _NEAR_DEPTH, np.nan, ends[..., :2] / ends[..., 2:])


def _outline_footprints(boxes: np.ndarray) -> np.ndarray:
    """Returns each box's outline from above, which ends with a line from its front to its centre."""
    corners = compute_corners(boxes)[..., :2]
    front = corners[:, [4, 6]].mean(1, keepdims=True)
    return np.concatenate([front, corners[:, [6, 2, 0, 4]], front, boxes[:, None, :2]], 1)


def draw_scene(
    views: Sequence[np.ndarray],
    lidar_to_image: np.ndarray,
    boxes: np.ndarray,
    labels: np.ndarray,
    class_names: Sequence[str],
    expected_boxes: np.ndarray | None = None,
) -> Figure:
    """Draws `boxes` [N, 9] in the RGB `views` and from above, where `expected_boxes` are shown in grey."""
    row_count = -(-len(views) // 3)
    figure = Figure(
        (20, max(5, row_count * 5 * views[0].shape[0] / views[0].shape[1]) + 0.6), dpi=90, layout="constrained"
    )
    grid, colours = figure.add_gridspec(row_count, 4), [f"C{label % 10}" for label in labels]
    for panel_index, view in enumerate(_PANEL_ORDER if len(views) == len(_PANEL_ORDER) else range(len(views))):
        panel, (height, width) = figure.add_subplot(grid[divmod(panel_index, 3)]), views[view].shape[:2]
        panel.imshow(views[view], extent=(0, width, height, 0))
        edges = project_edges(compute_corners(boxes), lidar_to_image[view]).reshape(-1, 2, 2)
        panel.add_collection(
            LineCollection(list(edges), colors=np.repeat(colours, len(_EDGES)).tolist(), linewidths=1.2)
        )
        panel.set(xlim=(0, width), ylim=(height, 0), xticks=[], yticks=[])
    panel = figure.add_subplot(grid[:, 3])
    expected_boxes = np.empty((0, 9)) if expected_boxes is None else expected_boxes
    panel.add_collection(LineCollection(list(_outline_footprints(expected_boxes)), colors="0.75", linewidths=2.5))
    panel.add_collection(LineCollection(list(_outline_footprints(boxes)), colors=colours, linewidths=1.2))
    panel.plot(0, 0, "k^")
    limit = 5 + abs(np.concatenate([boxes, expected_boxes])[:, :2]).max(initial=10)
    panel.set(xlim=(-limit, limit), ylim=(-limit, limit), aspect="equal", xlabel="x (m)", ylabel="y (m)")
    handles = [Patch(color=f"C{label % 10}", label=class_names[label]) for label in np.unique(labels)]
    handles += [Patch(color="0.75", label="labels")] * bool(len(expected_boxes))
    for text in (
        figure.legend(handles=handles, loc="outside lower center", ncols=11, frameon=False).get_texts()
        if handles
        else ()
    ):
        apply_font_fallback(text)
    return figure


def read_views(record: dict[str, Any]) -> list[np.ndarray]:
    return [read_image(view["file_name"], apply_exif=False)[0] for view in record["views"]]


def write_scene(
    record: dict[str, Any],
    views: Sequence[np.ndarray],
    instances: Instances,
    class_names: Sequence[str],
    directory: Path,
) -> None:
    """Writes the detections for the `MultiViewDataset` item `record` as a picture and as JSON."""
    boxes, labels = instances.pred_boxes3d.double().numpy(), instances.pred_classes.numpy()
    image_file, json_file = find_unused_paths(directory / Path(record["file_name"]).name, ".jpg", ".json")
    draw_scene(views, record["lidar_to_image"], boxes, labels, class_names, record["boxes3d"]).savefig(image_file)
    detections = [
        {"box3d": box, "score": score, "class": class_names[label], "class_index": label}
        for box, score, label in zip(boxes.round(3).tolist(), instances.scores.tolist(), labels.tolist(), strict=True)
    ]
    json_file.write_text(json.dumps({"sample_token": record["image_id"], "detections": detections}, indent=1))
