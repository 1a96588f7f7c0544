"""A validated object detection data set."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import numpy as np
from detectron2.structures import BoxMode
from torch.utils.data import Dataset

from ..errors import UserError
from .formats.labels import Exclusion, Id
from .masks import PackedMasks, encode_masks


@dataclass(frozen=True, eq=False)
class DetectionDataset(Dataset):
    """Items are Detectron2 dataset dicts. Annotations are stored in arrays, which forked workers do not copy."""

    name: str
    classes: dict[Id, str]  # category id in the annotation file -> class name, in label order
    files: list[str]
    image_ids: list[Id]
    sizes: np.ndarray  # [images, 2], height and width
    starts: np.ndarray  # [images + 1], the index of each image's first object
    boxes: np.ndarray  # [objects, 4], x, y, width and height in pixels
    labels: np.ndarray  # [objects]
    crowd: np.ndarray  # [objects]
    areas: np.ndarray  # [objects]
    exclusions: np.ndarray  # [objects], `Exclusion` values
    fingerprints: np.ndarray  # [images, 2]; see `splits.compute_fingerprint`
    label_files: list[str]  # every file that the labels were read from
    notes: dict[str, int]  # description of a recoverable annotation issue -> occurrence count
    masks: PackedMasks | None = None  # read only for models that predict masks
    stuff_names: frozenset[str] = frozenset()

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> dict[str, Any]:
        file_name, (height, width) = self.files[index], self.sizes[index].tolist()
        span = slice(self.starts[index], self.starts[index + 1])
        columns = (
            column[span].tolist() for column in (self.boxes, self.labels, self.crowd, self.areas, self.exclusions)
        )
        annotations = [
            dict(bbox=box, bbox_mode=BoxMode.XYWH_ABS, category_id=label, iscrowd=int(crowd), area=area)
            | ({Exclusion(exclusion).name.lower(): 1} if exclusion else {})
            for box, label, crowd, area, exclusion in zip(*columns, strict=True)
        ]
        if self.masks is not None:
            for object_index, annotation in enumerate(annotations, span.start):
                annotation["segmentation"] = self.masks.get_parts(object_index)
        return dict(
            file_name=file_name,
            image_id=self.image_ids[index],
            height=height,
            width=width,
            annotations=annotations,
        )

    @property
    def class_names(self) -> list[str]:
        return list(self.classes.values())

    @property
    def object_counts(self) -> np.ndarray:
        """Returns the number of objects in each image, excluding crowd regions."""
        return np.diff(np.concatenate([[0], (~self.crowd).cumsum()])[self.starts])

    @property
    def has_objects(self) -> np.ndarray:
        return self.object_counts > 0

    @property
    def max_object_count(self) -> int:
        return int(self.object_counts.max())

    @property
    def image_indices(self) -> np.ndarray:
        """Returns the image index of each object, with shape [objects]."""
        return np.repeat(np.arange(len(self)), np.diff(self.starts))

    def select_images(self, is_kept: np.ndarray) -> "DetectionDataset":
        indices, selected = np.flatnonzero(is_kept), self._select_objects(is_kept[self.image_indices])
        return replace(
            selected,
            files=[self.files[index] for index in indices],
            image_ids=[self.image_ids[index] for index in indices],
            sizes=self.sizes[indices],
            fingerprints=self.fingerprints[indices],
            starts=np.append(selected.starts[indices], selected.starts[-1]),
        )

    def drop_repeated_objects(self) -> "DetectionDataset":
        """Removes duplicate objects (same image, class, box, mask and flags), keeping the first occurrence."""
        rows = np.column_stack([self.image_indices, self.labels, self.boxes, self.crowd, self.exclusions])
        rows = rows if self.masks is None else np.column_stack([rows, self.masks.checksums])
        is_first = np.zeros(len(rows), bool)
        is_first[np.unique(rows.view(f"V{rows.itemsize * rows.shape[1]}"), return_index=True)[1]] = True
        notes = self.notes | ({} if is_first.all() else {"duplicate objects dropped": int((~is_first).sum())})
        return replace(self._select_objects(is_first), notes=notes)

    def _select_objects(self, is_kept: np.ndarray) -> "DetectionDataset":
        columns = {name: getattr(self, name)[is_kept] for name in ("boxes", "labels", "crowd", "areas", "exclusions")}
        masks = None if self.masks is None else self.masks[is_kept]
        return replace(self, starts=np.concatenate([[0], is_kept.cumsum()])[self.starts], masks=masks, **columns)

    def check_masks(self, image_count: int) -> None:
        """Decodes the masks of the first `image_count` images. Raises `UserError` if a file lacks a listed segment."""
        for index in range(min(len(self), image_count)) if self.masks is not None else ():
            encode_masks(self[index])

    def drop_stuff(self) -> "DetectionDataset":
        is_thing = np.array([name not in self.stuff_names for name in self.class_names])
        return self._select_objects(is_thing[self.labels])

    def rename_classes(self, new_names: Mapping[str, str]) -> "DetectionDataset":
        """Renames the classes in `new_names`. Classes with equal names merge; an empty name removes the objects.

        A merged class is stuff if any of its parts is.
        """
        names = [new_names.get(name, name) for name in self.class_names]
        unique_names = [name for name in dict.fromkeys(names) if name]
        labels = np.array([unique_names.index(name) if name else -1 for name in names], int)[self.labels]
        classes = {list(self.classes)[names.index(name)]: name for name in unique_names}
        stuff_names = frozenset(
            new for old, new in zip(self.class_names, names, strict=True) if new and old in self.stuff_names
        )
        return replace(self, classes=classes, labels=labels, stuff_names=stuff_names)._select_objects(labels >= 0)

    def remap_classes(self, names: Sequence[str]) -> "DetectionDataset":
        """Returns a copy whose labels are indices into `names`. Classes are matched by name, not by category id."""
        dataset_names, index_by_name = self.class_names, {name: index for index, name in enumerate(names)}
        if unknown_names := [
            dataset_names[label] for label in np.unique(self.labels) if dataset_names[label] not in index_by_name
        ]:
            raise UserError(
                f"'{self.name}' has objects of {len(unknown_names)} classes that the model lacks, "
                f"including {unknown_names[:5]}. "
                f"The model's {len(names)} classes, from its training data or checkpoint, "
                f"start with {list(names[:5])}. "
                "Use a checkpoint trained on these classes, or rename each with --class-map NAME=MODEL_NAME."
            )
        id_by_name = {name: id_ for id_, name in self.classes.items()}
        unused_ids = count(1 + max((int(id_) for id_ in self.classes if str(id_).isdecimal()), default=0))
        classes = {id_by_name[name] if name in id_by_name else next(unused_ids): name for name in names}
        return replace(
            self, classes=classes, labels=np.array([index_by_name.get(name, -1) for name in dataset_names])[self.labels]
        )
