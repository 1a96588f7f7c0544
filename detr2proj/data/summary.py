"""Formats a data set's statistics as text."""

import numpy as np
from tabulate import tabulate

from .dataset import DetectionDataset

_INPUT_SIDE, _MIN_OBJECT_SIDE, _TILED_OBJECT_SIDE = 640, 12, 24  # in pixels of a typical model input


def recommend_tile_size(dataset: DetectionDataset) -> int | None:
    """Returns a tile size if a tenth of the objects would be too small in a typical input, and otherwise None."""
    if not len(dataset.boxes):
        return None
    sides, short_sides = np.sqrt(dataset.boxes[:, 2:].prod(1)), dataset.sizes.min(1)[dataset.image_indices]
    tile_size = max(_INPUT_SIDE // 2, 32 * round(np.quantile(sides, 0.1) * _INPUT_SIDE / _TILED_OBJECT_SIDE / 32))
    is_small = np.quantile(sides * _INPUT_SIDE / short_sides, 0.1) < _MIN_OBJECT_SIDE
    return tile_size if is_small and 2 * tile_size <= np.median(short_sides) else None


def format_summary(dataset: DetectionDataset, other_problems: dict[str, int], errors: list[str]) -> str:
    image_indices = dataset.image_indices
    sides = np.sqrt(dataset.boxes[:, 2] * dataset.boxes[:, 3])
    rows = []
    for label, name in enumerate(dataset.class_names):
        class_mask = dataset.labels == label
        side_statistics = (
            " / ".join(f"{side:.0f}" for side in np.percentile(sides[class_mask], [0, 50, 100]))
            if class_mask.any()
            else ""
        )
        rows.append((name, class_mask.sum(), len(np.unique(image_indices[class_mask])), side_statistics))
    headers = ("class", "objects", "images", "box side in pixels: min / median / max")
    (min_height, min_width), (max_height, max_width) = dataset.sizes[dataset.sizes.prod(1).argsort()[[0, -1]]]
    problems = (
        dataset.notes
        | other_problems
        | {
            "images without objects": int((~dataset.has_objects).sum()),
            "classes without objects": sum(row[1] == 0 for row in rows),
            "boxes under 2% of their image's short side": int(
                (sides < 0.02 * dataset.sizes.min(1)[image_indices]).sum()
            ),
        }
    )
    lines = [
        f"{len(dataset)} images, from {min_width}x{min_height} to {max_width}x{max_height}; "
        f"{len(sides)} objects, at most {dataset.max_object_count} in an image.\n",
        tabulate(rows, headers, disable_numparse=True),
        *(["\nErrors:", *(f"  {error}" for error in errors)] if errors else []),
        *(["\nNon-fatal problems:"] if any(problems.values()) else [] if errors else ["\nNo problems found."]),
        *(f"  {problem}: {count}" for problem, count in problems.items() if count),
    ]
    if tile_size := recommend_tile_size(dataset):
        lines.append(f"\nMany objects are small for their images. Train and predict with --tile-size {tile_size}.")
    return "\n".join(lines)
