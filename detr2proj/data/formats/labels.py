"""The `Labels` structure that every format reader returns, and common parsing utilities."""

import math
import unicodedata
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

import numpy as np
from yaml import YAMLError

from ...errors import UserError

Id = int | float | str
PARSE_ERRORS = (LookupError, TypeError, ValueError, AttributeError, OverflowError, OSError, ParseError, YAMLError)
# `area` is 0 if unspecified, `record` is the object's number in its file, and `index` is its position in `masks`.
OBJECT_DTYPE = np.dtype(
    [
        ("box", float, 4),
        *((name, float) for name in ("image", "label", "crowd", "area", "record", "exclusion", "index")),
    ]
)


class Exclusion(IntEnum):
    """An excluded object is neither a false negative nor, when it is detected, a false positive."""

    NONE = 0
    DIFFICULT = 1  # used in training, as in Detectron2
    IGNORE = 2  # also excluded from training


_EXCLUSION_NOTES = {
    Exclusion.DIFFICULT: "'difficult' objects, which are used in training but excluded from evaluation",
    Exclusion.IGNORE: "'ignore' objects, which are excluded from training and evaluation",
}


@dataclass
class Labels:
    """A data set's annotations as parsed from its files, before validation against the images."""

    name: str
    record_format: str  # format string for an object's location in its file, such as "line {}"
    is_normalised: bool = False  # box coordinates are in [0, 1], not in pixels
    classes: dict[Id, str] = field(default_factory=dict)
    files: list[str] = field(default_factory=list)
    image_ids: list[Id] = field(default_factory=list)
    stated_sizes: list[tuple[int, int]] = field(default_factory=list)  # height and width; 0 if unspecified
    sources: list[str] = field(default_factory=list)  # the annotation file of each image
    metadata_files: list[str] = field(default_factory=list)  # class lists and image lists
    object_buffer: array = field(default_factory=lambda: array("d"))  # backing storage of `objects`
    masks: list[Any] = field(default_factory=list)  # each object's unvalidated mask parts (see `data.masks`), or None
    stuff_names: set[str] = field(default_factory=set)  # the classes that a panoptic file marks as stuff
    notes: Counter[str] = field(default_factory=Counter)  # recoverable annotation issue -> occurrence count

    @property
    def objects(self) -> np.ndarray:
        """Returns a structured array of OBJECT_DTYPE, with (x, y, width, height) boxes."""
        return np.frombuffer(self.object_buffer, OBJECT_DTYPE)

    def add_image(self, file: str, image_id: Id, source: str, height: Any = 0, width: Any = 0) -> int:
        self.stated_sizes.append((round(float(height or 0)), round(float(width or 0))))
        self.files.append(file)
        self.image_ids.append(image_id)
        self.sources.append(source)
        return len(self.files) - 1

    def add_object(
        self,
        image: int,
        label: int,
        box: Sequence[float],
        record: int,
        crowd: bool = False,
        area: float = 0,
        flags: Mapping[str, Any] | None = None,
        mask: Any = None,
    ) -> None:
        """Appends one object. `flags` may contain "difficult", "ignore" and CVAT's "rotation".

        The rotation is in degrees about the centre of `box`.
        """
        if len(box) != 4 or not math.isfinite(sum(box)) or box[2] < 0 or box[3] < 0:
            raise ValueError(f"a box must be four numbers, with a non-negative width and height; got {list(box)}")
        exclusion = Exclusion.NONE
        if flags:
            if degrees := float(flags.get("rotation") or 0):
                box = _enclose_rotated_box(box, degrees)
                self.notes["rotated boxes replaced by their axis-aligned bounding box"] += 1
            exclusions = (kind for kind in _EXCLUSION_NOTES if parse_flag(flags.get(kind.name.lower())))
            if exclusion := max(exclusions, default=Exclusion.NONE):
                self.notes[_EXCLUSION_NOTES[exclusion]] += 1
        self.object_buffer.extend((*box, image, label, crowd, area, record, exclusion, len(self.masks)))
        self.masks.append(mask)

    def format_location(self, row: np.void) -> str:
        """Returns the file and record of one row of `objects`."""
        return f"'{self.sources[int(row['image'])]}', {self.record_format.format(int(row['record']))}"

    def get_or_add_label(self, name: Any) -> int:
        """Returns the label of class `name`, adding the class if it is new. For formats without a class list."""
        name = normalise_class_name(name)
        self.classes.setdefault(name, name)
        return list(self.classes).index(name)


Splits = dict[str, Callable[[], Labels]]  # "train", "val", "test" or "all" -> its reader


def parse_flag(value: Any) -> bool:
    return str(value).strip().lower() in ("1", "1.0", "true", "yes")


def _enclose_rotated_box(box: Sequence[float], degrees: float) -> tuple[float, float, float, float]:
    x, y, width, height = box
    cosine, sine = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    outer_width, outer_height = width * cosine + height * sine, width * sine + height * cosine
    return x + (width - outer_width) / 2, y + (height - outer_height) / 2, outer_width, outer_height


def normalise_class_name(value: Any) -> str:
    """Strips surrounding whitespace and applies Unicode NFC, so that visually identical names compare equal."""
    if value is None or not str(value).strip():
        raise ValueError(f"a class has no name: expected a non-empty string, got {value!r}")
    return unicodedata.normalize("NFC", str(value).strip())


def normalise_id(id_: Id) -> str:
    """Converts `id_` to a string, so that 7, 7.0 and "7" compare equal."""
    return str(int(id_) if isinstance(id_, float) and id_.is_integer() else id_)


def create_parse_error(location: object, error: Exception) -> UserError:
    return UserError(f"{location}: {f'missing field {error}' if isinstance(error, KeyError) else error}.")


@contextmanager
def report_parse_errors(file: Path | str, record: str = "") -> Iterator[None]:
    """Converts PARSE_ERRORS to a `UserError` that names `file` and `record`."""
    try:
        yield
    except PARSE_ERRORS as error:
        raise create_parse_error(f"'{file}', {record}" if record else f"'{file}'", error) from error


def read_numbered_lines(file: Path) -> list[tuple[int, str]]:
    """Returns (line number, stripped text) for each non-blank line."""
    with report_parse_errors(file):
        lines = file.read_text(encoding="utf-8-sig").splitlines()
    return [(line_number, line.strip()) for line_number, line in enumerate(lines, 1) if line.strip()]


def compute_enclosing_box(xs: Sequence[float], ys: Sequence[float]) -> tuple[float, float, float, float]:
    if not math.isfinite(sum(xs) + sum(ys)):
        raise ValueError("point coordinates must be finite numbers")
    return min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)
