"""Writes detections as a data set that labelling tools and this project's readers open."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from detectron2.structures import Instances

from ..data.masks import encode_bitmap
from ..errors import UserError
from ..outputs import find_unused_paths

_DESCRIPTION = "Model-labelled by detr2proj. Review the labels before training on them."


class LabelWriter:
    """Copies each image into `directory`/images. A subclass writes the labels."""

    def __init__(self, directory: Path, class_names: Sequence[str]) -> None:
        if directory.exists() and any(directory.iterdir()):
            raise UserError(f"'{directory}' is not empty. A data set is written only to a new or empty directory.")
        self.directory, self.class_names, self.used_stems = directory, class_names, set[str]()

    def add_image(self, source: Path, instances: Instances) -> None:
        # Stems are unique in any letter case, since a YOLO label file has its image's stem.
        stem, number = source.stem, 1
        while stem.casefold() in self.used_stems:
            stem = f"{source.stem}-{(number := number + 1)}"
        self.used_stems.add(stem.casefold())
        (copy,) = find_unused_paths(self.directory / "images" / f"{stem}{source.suffix}", source.suffix)
        shutil.copyfile(source, copy)
        self.write_labels(copy, instances)

    def write_labels(self, image: Path, instances: Instances) -> None:
        raise NotImplementedError

    def close(self) -> None:
        if self.used_stems:
            self.write_index()

    def write_index(self) -> None:
        """Writes the file that describes the whole data set."""
        raise NotImplementedError


class CocoWriter(LabelWriter):
    def __init__(self, directory: Path, class_names: Sequence[str]) -> None:
        super().__init__(directory, class_names)
        self.images: list[dict[str, Any]] = []
        self.annotations: list[dict[str, Any]] = []

    def write_labels(self, image: Path, instances: Instances) -> None:
        (height, width), image_id = instances.image_size, len(self.images) + 1
        self.images.append(dict(id=image_id, file_name=image.name, height=height, width=width))
        for index, (left, top, right, bottom) in enumerate(instances.pred_boxes.tensor.tolist()):
            box = [round(value, 3) for value in (left, top, right - left, bottom - top)]
            annotation = dict(
                id=len(self.annotations) + 1, image_id=image_id, bbox=box, area=box[2] * box[3], iscrowd=0
            )
            annotation |= dict(category_id=int(instances.pred_classes[index]) + 1, score=float(instances.scores[index]))
            if instances.has("pred_masks"):
                mask = instances.pred_masks[index].numpy()
                annotation |= dict(segmentation=encode_bitmap(mask), area=int(np.count_nonzero(mask)))  # type: ignore[arg-type]
            if annotation["area"] and min(box[2:]) > 0:
                self.annotations.append(annotation)

    def write_index(self) -> None:
        categories = [dict(id=id_, name=name) for id_, name in enumerate(self.class_names, 1)]
        contents = dict(
            info={"description": _DESCRIPTION}, images=self.images, annotations=self.annotations, categories=categories
        )
        (self.directory / "annotations.json").write_text(json.dumps(contents))


class YoloWriter(LabelWriter):
    """Writes boxes only: YOLO's single polygon per object cannot hold a mask with holes or several parts."""

    def write_labels(self, image: Path, instances: Instances) -> None:
        (height, width), lines = instances.image_size, []
        for label, (left, top, right, bottom) in zip(
            instances.pred_classes.tolist(), instances.pred_boxes.tensor.tolist(), strict=True
        ):
            box = (
                (left + right) / 2 / width,
                (top + bottom) / 2 / height,
                (right - left) / width,
                (bottom - top) / height,
            )
            if min(box[2:]) > 0:
                lines.append(f"{label} {' '.join(f'{value:.8f}' for value in box)}\n")
        (self.directory / "labels").mkdir(exist_ok=True)
        (self.directory / "labels" / f"{image.stem}.txt").write_text("".join(lines))

    def write_index(self) -> None:
        settings = yaml.safe_dump(dict(train="images", names=dict(enumerate(self.class_names))), allow_unicode=True)
        (self.directory / "data.yaml").write_text(f"# {_DESCRIPTION}\n{settings}", "utf-8")


LABEL_WRITERS = {"coco": CocoWriter, "yolo": YoloWriter}
