"""Writes a small data set in COCO's panoptic format."""

import json

import numpy as np
from PIL import Image

CATEGORIES = [
    dict(id=1, name="disc", isthing=1),
    dict(id=95, name="sky", isthing=0),
    dict(id=7, name="soil", isthing=0),
]
SEGMENT_IDS = {"disc": 3 + 256 * 7 + 65536 * 200, "sky": 9, "soil": 70000}


def create_segment_masks(index):
    """The masks of image `index`, of size 60x80. The last row is void."""
    y, x = np.mgrid[:60, :80]
    disc = (x - 20 - 8 * index) ** 2 + (y - 30) ** 2 < 150
    return {"disc": disc, "sky": (y < 30) & ~disc, "soil": (y >= 30) & (y < 59) & ~disc}


def write_panoptic_dataset(path, indices):
    """Writes the JSON file `path`, its PNG directory and images/."""
    images, annotations = [], []
    for directory in (path.with_suffix(""), path.parent / "images"):
        directory.mkdir(parents=True, exist_ok=True)
    for index in indices:
        ids, segments, masks = np.zeros((60, 80), np.uint32), [], create_segment_masks(index)
        for category in CATEGORIES:
            ids[mask := masks[category["name"]]] = id_ = SEGMENT_IDS[category["name"]]
            left, top, right, bottom = Image.fromarray(mask).getbbox()
            box = [left, top, right - left, bottom - top]
            segments.append(dict(id=id_, category_id=category["id"], iscrowd=0, area=int(mask.sum()), bbox=box))
        image = Image.fromarray(ids.view(np.uint8).reshape(60, 80, 4)[..., :3].copy())
        image.save(path.with_suffix("") / f"{index}.png")
        image.save(path.parent / "images" / f"{index}.jpg")
        images.append(dict(id=index, file_name=f"{index}.jpg", height=60, width=80))
        annotations.append(dict(image_id=index, file_name=f"{index}.png", segments_info=segments))
    path.write_text(json.dumps(dict(images=images, annotations=annotations, categories=CATEGORIES)))
    return path
