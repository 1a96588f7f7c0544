"""Stores and rasterises mask annotations.

A mask is the union of a list of parts. A part is a polygon [x, y, x, y, ...] in pixels, a compressed COCO RLE, or
`{"file": ..., "segment_id": ...}`, which selects pixels of a PNG file.
"""

import marshal
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
from detectron2.data import transforms as T
from PIL import Image
from pycocotools import mask as coco_mask

from ..errors import UserError

Rle = dict[str, Any]


@dataclass(frozen=True, eq=False)
class PackedMasks:
    """Stores all objects' mask parts in one buffer, which forked loader workers share without copying."""

    buffer: bytes
    spans: np.ndarray  # [objects, 2], the start and end byte offsets in `buffer`
    checksums: np.ndarray  # [objects], CRC-32 values that are independent of file paths

    def __getitem__(self, selection: np.ndarray) -> "PackedMasks":
        return replace(self, spans=self.spans[selection], checksums=self.checksums[selection])

    def get_parts(self, index: int) -> list[Any]:
        parts = marshal.loads(self.buffer[slice(*self.spans[index])])
        return [np.frombuffer(part).tolist() if isinstance(part, bytes) else part for part in parts]


def read_segment_ids(file: str) -> np.ndarray:
    """Returns the segment ids [height, width] in the PNG `file`.

    An id is a palette index or grey level or, in an RGB file, COCO's R + 256 G + 65536 B.
    """
    try:
        with Image.open(file) as image:
            pixels = np.asarray(image).astype(np.int32)
    except (OSError, SyntaxError) as error:
        raise UserError(f"Cannot read the mask file '{file}': {error}") from error
    pixels = np.atleast_3d(pixels)
    return pixels[..., 0] if pixels.shape[2] < 3 else pixels[..., 0] + (pixels[..., 1] << 8) + (pixels[..., 2] << 16)


def encode_bitmap(mask: np.ndarray) -> Rle:
    """Returns the RLE of `mask`. Only its occupied rows and columns are copied to column-major order, which is slow."""
    column_major = np.zeros(mask.shape, np.uint8, order="F")
    if len(rows := np.flatnonzero(mask.any(1))):
        band = mask[rows[0] : rows[-1] + 1]
        columns = np.flatnonzero(band.any(0))
        column_major[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1] = band[:, columns[0] : columns[-1] + 1]
    return _decode_counts(coco_mask.encode(column_major))


def _decode_counts(rle: Any) -> Rle:
    """Returns `rle` with `counts` as a string. pycocotools returns bytes, which are not JSON-serialisable."""
    return {"size": [int(side) for side in rle["size"]], "counts": rle["counts"].decode()}


def _encode_parts(parts: Sequence[Any], size: Sequence[int], read_ids: Callable[[str], np.ndarray]) -> Rle:
    polygons = [list(part) for part in parts if not isinstance(part, dict)]
    rles = [*coco_mask.frPyObjects(polygons, *size)] if polygons else []
    for part in (part for part in parts if isinstance(part, dict)):
        if "file" not in part:
            rles.append(part)
        elif (bitmap := read_ids(part["file"]) == part["segment_id"]).any():
            rles.append(encode_bitmap(bitmap))
        else:
            raise UserError(f"The annotations list the segment id {part['segment_id']}, but '{part['file']}' lacks it.")
    return _decode_counts(coco_mask.merge(rles))


def encode_masks(record: dict[str, Any]) -> list[Rle]:
    """Returns one RLE per annotation of `record`, at the image's original size."""
    size, read_ids = (record["height"], record["width"]), cache(read_segment_ids)
    return [_encode_parts(annotation["segmentation"], size, read_ids) for annotation in record["annotations"]]


def transform_masks(record: dict[str, Any], transform: T.Transform, size: tuple[int, int]) -> np.ndarray:
    """Returns the masks [objects, height, width] of `record` after `transform`, whose output image has `size`."""
    masks, read_ids = np.empty((len(record["annotations"]), *size), bool), cache(read_segment_ids)
    for mask, annotation in zip(masks, record["annotations"], strict=True):
        parts = annotation["segmentation"]
        parts = [parts] if isinstance(parts, dict) else parts
        if any(isinstance(part, dict) for part in parts):
            rle = _encode_parts(parts, (record["height"], record["width"]), read_ids)
            mask[:] = transform.apply_segmentation(np.ascontiguousarray(coco_mask.decode(rle))) == 1  # 255 is padding
        else:  # polygons are rasterised once, at the final size
            polygons = [transform.apply_coords(np.array(part, float).reshape(-1, 2)).ravel() for part in parts]
            mask[:] = coco_mask.decode(_encode_parts(polygons, size, read_ids))
    return masks
