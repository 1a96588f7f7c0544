"""Measures recall with and without tiles on 4x4 mosaics of a COCO file's images, and memory by the tile count."""

import argparse
import resource
from itertools import batched, islice

import numpy as np
import torch
from detectron2.structures import Boxes, Instances, pairwise_iou
from PIL import Image
from scipy.optimize import linear_sum_assignment

from detr2proj import Predictor
from detr2proj.data.catalog import DataSource
from detr2proj.data.dataset import DetectionDataset
from detr2proj.data.images import read_image
from detr2proj.engine.tiling import list_tiles

_CELL_HEIGHT, _CELL_WIDTH, _TILE_SIZE = 480, 640, 640


def build_mosaic(dataset: DetectionDataset, indices: tuple[int, ...]) -> tuple[np.ndarray, Boxes, torch.Tensor]:
    """Returns a mosaic of 16 images, each shrunk to fit its cell, with the objects' boxes and labels."""
    canvas, corners, labels = Image.new("RGB", (4 * _CELL_WIDTH, 4 * _CELL_HEIGHT)), [], []
    for cell, index in enumerate(indices):
        image, origin = (
            Image.fromarray(read_image(dataset.files[index])[0]),
            (cell % 4 * _CELL_WIDTH, cell // 4 * _CELL_HEIGHT),
        )
        image.thumbnail((_CELL_WIDTH, _CELL_HEIGHT))
        canvas.paste(image, origin)
        rows = (dataset.image_indices == index) & ~dataset.crowd
        boxes = dataset.boxes[rows] * image.height / dataset.sizes[index, 0]
        corners.append(np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]) + np.tile(origin, 2))
        labels.append(dataset.labels[rows])
    return np.asarray(canvas), Boxes(torch.from_numpy(np.vstack(corners))), torch.from_numpy(np.hstack(labels))


def count_matches(instances: Instances, boxes: Boxes, labels: torch.Tensor) -> int:
    is_match = (pairwise_iou(instances.pred_boxes, boxes) >= 0.5) & (instances.pred_classes[:, None] == labels)
    return int(is_match[linear_sum_assignment(is_match.numpy(), maximize=True)].sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("annotations")
    parser.add_argument("--weights", default="hf://facebook/detr-resnet-50")
    parser.add_argument("--mosaics", type=int, default=6)
    args = parser.parse_args()
    predictor = Predictor(args.weights)
    dataset = DataSource(args.annotations).open_dataset("val").remap_classes(predictor.class_names)
    mosaics = [build_mosaic(dataset, indices) for indices in islice(batched(range(len(dataset)), 16), args.mosaics)]
    for side in (1152, 5248):  # first, since the peak of a process only rises
        pixels = np.pad(
            mosaics[0][0][:side, :side], [(0, max(0, side - n)) for n in mosaics[0][0].shape[:2]] + [(0, 0)], "wrap"
        )
        predictor(pixels, tile_size=_TILE_SIZE)
        tile_count, peak = len(list_tiles(side, side, _TILE_SIZE)), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        print(f"{tile_count} tiles: a peak of {peak / 1e6:.2f} GB, with an image of {pixels.nbytes / 1e9:.2f} GB.")
    for tile_size in (0, _TILE_SIZE):
        detections = [predictor(pixels, tile_size=tile_size) for pixels, _, _ in mosaics]
        match_count = sum(count_matches(found, *mosaic[1:]) for found, mosaic in zip(detections, mosaics, strict=True))
        object_count, detection_count = sum(len(mosaic[2]) for mosaic in mosaics), sum(map(len, detections))
        print(f"Tile size {tile_size}: {match_count} of {object_count} objects found, by {detection_count} detections.")


if __name__ == "__main__":
    main()
