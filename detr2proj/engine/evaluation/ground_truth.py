"""Converts a `DetectionDataset` to a COCO ground-truth dictionary with integer ids."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from ...data.dataset import DetectionDataset
from ...data.formats.labels import Id
from ...data.masks import encode_bitmap, encode_masks

_IGNORED_AREA = 1e11  # exceeds COCO's "all" area range, so the object and its matched detection are ignored


def is_excluded(annotation: dict[str, Any]) -> bool:
    return "difficult" in annotation or "ignore" in annotation


def index_images(dataset: DetectionDataset) -> dict[Id, int]:
    """Maps each image id of `dataset` to its index in sorted order, which breaks ties between equal scores."""
    image_ids = sorted(dataset.image_ids, key=lambda id_: (isinstance(id_, str), id_))
    return {id_: index for index, id_ in enumerate(image_ids)}


def _list_annotations(record: dict[str, Any], has_masks: bool) -> list[dict[str, Any]]:
    annotations = []
    rles = encode_masks(record) if has_masks else [None] * len(record["annotations"])
    for source, rle in zip(record["annotations"], rles, strict=True):
        annotation = {key: source[key] for key in ("bbox", "category_id", "iscrowd", "area")}
        if rle is not None:
            annotation["segmentation"] = rle
            # If the annotation has no area, or its area equals the box area, size ranges use the mask area.
            if abs(source["area"] / (source["bbox"][2] * source["bbox"][3]) - 1) < 0.01:
                annotation["area"] = float(coco_mask.area(rle))
        annotations.append(annotation | ({"area": _IGNORED_AREA} if is_excluded(source) else {}))
    return annotations


def _list_segments(record: dict[str, Any], is_stuff: Sequence[bool]) -> list[dict[str, Any]]:
    """Returns disjoint segments, with one per stuff class. Things cover stuff, and later objects cover earlier ones.

    Excluded objects are omitted, so their pixels are void.
    """
    rles_by_segment = defaultdict(list)
    for index, (source, rle) in enumerate(zip(record["annotations"], encode_masks(record), strict=True)):
        if not is_excluded(source):
            label = source["category_id"]
            rles_by_segment[-1 if is_stuff[label] else index, label, source["iscrowd"]].append(rle)
    segments, is_covered = [], np.zeros((record["height"], record["width"]), bool, order="F")
    for (_, label, is_crowd), rles in sorted(rles_by_segment.items(), reverse=True):
        mask = coco_mask.decode(coco_mask.merge(rles)).astype(bool) & ~is_covered
        is_covered |= mask
        if area := int(np.count_nonzero(mask)):
            segments.append(dict(category_id=label, iscrowd=is_crowd, area=area, segmentation=encode_bitmap(mask)))
    return segments[::-1]


def build_ground_truth(dataset: DetectionDataset, panoptic: bool = False) -> dict[str, Any]:
    """Returns `dataset` as a COCO dictionary, with class indices as category ids and masks as RLEs."""
    index_by_image_id = index_images(dataset)
    is_stuff = [name in dataset.stuff_names for name in dataset.class_names]
    annotations: list[dict[str, Any]] = []
    for record in (dataset[index] for index in range(len(dataset))):
        for row in (
            _list_segments(record, is_stuff) if panoptic else _list_annotations(record, dataset.masks is not None)
        ):
            # Ids start at 1, because pycocotools uses 0 for "unmatched".
            annotations.append(row | {"id": len(annotations) + 1, "image_id": index_by_image_id[record["image_id"]]})
    sizes = dict(zip(dataset.image_ids, dataset.sizes.tolist(), strict=True))
    return {
        "info": {},
        "categories": [
            {"id": label, "name": name, "isthing": int(not is_stuff[label])}
            for label, name in enumerate(dataset.class_names)
        ],
        "images": [
            {"id": index, "height": sizes[id_][0], "width": sizes[id_][1]} for id_, index in index_by_image_id.items()
        ],
        "annotations": annotations,
    }
