"""Validates the mask annotations in a `Labels` structure, and serialises them to `PackedMasks`."""

import base64
import io
import marshal
import zlib
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import Image
from pycocotools import mask as coco_mask

from ..errors import UserError
from .formats.labels import PARSE_ERRORS, Labels, create_parse_error
from .masks import PackedMasks, encode_bitmap
from .splits import compute_fingerprint

_MAX_DROPPED_FRACTION = 0.05  # of the objects; more empty masks than this indicate an export of boxes
_MARSHAL_VERSION = 2  # later versions depend on reference counts, so equal values may give different bytes


def pack_masks(labels: Labels, objects: np.ndarray, sizes: np.ndarray) -> tuple[PackedMasks, np.ndarray]:
    """Returns the packed masks of `objects`, and a flag per object that is False if the mask has no area.

    `sizes` contains each image's (height, width).
    """
    masks = [labels.masks[index] for index in objects["index"].astype(int)]
    is_missing = np.array([*map(_is_missing, masks)], bool) & (objects["crowd"] == 0)
    if is_missing.any():
        location = labels.format_location(objects[is_missing.argmax()])
        count = (
            "only boxes and no masks" if is_missing.all() else f"no mask for {is_missing.sum()} of {len(masks)} objects"
        )
        raise UserError(
            f"'{labels.name}' has {count}; the first such object is {location}. The config predicts masks, so export "
            "polygons or masks for every object, or use a config for boxes."
        )
    buffer, read_size, read_fingerprint = (
        io.BytesIO(),
        lru_cache(1)(_read_image_size),
        lru_cache(1)(compute_fingerprint),
    )
    spans, checksums = np.zeros((len(masks), 2), np.int64), np.zeros(len(masks), np.uint32)
    for index, (mask, size) in enumerate(zip(masks, sizes[objects["image"].astype(int)].tolist(), strict=True)):
        if _is_missing(mask):  # a crowd region, whose box is then ignored in evaluation
            left, top, width, height = objects["box"][index].tolist()
            mask = [left, top, left + width, top, left + width, top + height, left, top + height]
        try:
            parts = [_parse_part(part, size, labels.is_normalised, read_size) for part in _list_parts(mask)]
        except PARSE_ERRORS as error:
            raise create_parse_error(labels.format_location(objects[index]), error) from error
        if parts := [part for part in parts if part is not None]:
            spans[index] = buffer.tell(), buffer.tell() + buffer.write(marshal.dumps(parts, _MARSHAL_VERSION))
            files = [part["file"] for part in parts if isinstance(part, dict) and "file" in part]
            labels.metadata_files += files
            contents = [part.get("segment_id", part) if isinstance(part, dict) else part for part in parts]
            contents += [read_fingerprint(file)[0] for file in files]
            checksums[index] = zlib.crc32(marshal.dumps(contents, _MARSHAL_VERSION))
    is_usable = spans[:, 1] > 0
    if (dropped_count := int((~is_usable).sum())) > _MAX_DROPPED_FRACTION * len(masks):
        raise UserError(
            f"In '{labels.name}', {dropped_count} of {len(masks)} masks are empty or have fewer than 3 points; the "
            f"first is {labels.format_location(objects[is_usable.argmin()])}. Export a mask for every object."
        )
    labels.notes["objects dropped because their masks have no area"] += dropped_count
    return PackedMasks(buffer.getvalue(), spans, checksums), is_usable


def _is_missing(mask: Any) -> bool:
    """Returns whether `mask` is None, `[]` or `[[]]`, which exports write for an object that has only a box."""
    return not mask or (isinstance(mask, list) and all(isinstance(part, list) and not part for part in mask))


def _list_parts(mask: Any) -> list[Any]:
    """Returns `mask` as a list of parts. Also accepts one polygon without the outer list, flat or as [x, y] pairs."""
    if isinstance(mask, dict):
        return [mask]
    if all(isinstance(item, int | float) or (isinstance(item, list) and len(item) == 2) for item in mask):
        return [mask]
    return list(mask)


def _read_image_size(file: str) -> list[int]:
    with Image.open(file) as image:
        return [image.height, image.width]


def _parse_part(part: Any, size: list[int], is_normalised: bool, read_size: Any) -> Any:
    """Returns `part` in the storage format of `PackedMasks`, or None for an empty RLE or a polygon below 3 points."""
    if not isinstance(part, dict):
        return _parse_polygon(part, size, is_normalised)
    if "png" in part:  # labelme's format: a base64-encoded PNG file and the position of its top-left pixel
        canvas = Image.new("L", (size[1], size[0]))
        canvas.paste(Image.open(io.BytesIO(base64.b64decode(part["png"]))).convert("L"), part["position"])
        return encode_bitmap(np.asarray(canvas) > 0)
    height, width = map(int, read_size(part["file"]) if "segment_id" in part else part["size"])
    if [height, width] != size:
        raise ValueError(f"its mask is {width}x{height}, but its image is {size[1]}x{size[0]}")
    if "segment_id" in part:
        return part
    counts = part["counts"] if isinstance(part["counts"], list) else _decompress_counts(part["counts"])
    if min(counts) < 0 or sum(counts) != height * width:
        raise ValueError(
            f"its mask's run lengths must add up to the {height * width} pixels of its image, and be non-negative; "
            f"'counts' has the sum {sum(counts)} and the minimum {min(counts)}"
        )
    rle = coco_mask.frPyObjects({"size": size, "counts": counts}, *size)
    return {"size": size, "counts": rle["counts"].decode()} if coco_mask.area(rle) else None


def _decompress_counts(text: str | bytes) -> list[int]:
    """Decodes the compressed COCO RLE `text` to run lengths.

    Each character encodes 5 bits, and each value is sign-extended. From index 3 on, value i is a delta from run length
    i - 2.
    """
    codes = np.frombuffer(text.encode() if isinstance(text, str) else text, np.uint8).astype(np.int64) - 48
    ends = np.flatnonzero(codes & 32 == 0)
    if not len(ends) or ends[-1] != len(codes) - 1 or codes.min() < 0 or codes.max() > 63:
        raise ValueError(f"its mask's 'counts' is not a compressed COCO RLE: got {text[:40]!r}")
    starts = np.append(0, ends[:-1] + 1)
    shifts = 5 * (np.arange(len(codes)) - np.repeat(starts, ends - starts + 1))
    counts = np.add.reduceat((codes & 31) << shifts, starts) - ((codes[ends] & 16) << (shifts[ends] + 1))
    counts[1::2], counts[2::2] = counts[1::2].cumsum(), counts[2::2].cumsum()
    return counts.tolist()


def _parse_polygon(values: Any, size: list[int], is_normalised: bool) -> bytes | None:
    coordinates = np.asarray(values, float).ravel()
    if len(coordinates) < 6:
        return None
    if len(coordinates) % 2:
        raise ValueError(f"a polygon must have an even number of coordinates, got {len(coordinates)}")
    if is_normalised:
        coordinates = (coordinates.reshape(-1, 2) * size[::-1]).ravel()
    largest = np.abs(coordinates).max()
    if not largest <= 2 * max(size):
        raise ValueError(
            "its polygon has a coordinate that is not finite or is far outside the image: "
            f"expected an absolute value of at most {2 * max(size)}, got {largest:g}"
        )
    if largest <= 1 and max(size) > 8 and not is_normalised and coordinates.min() > 0:
        raise ValueError(
            "its polygon appears to be in fractions of the image, but must be in pixels: "
            f"the largest coordinate is {largest:g} in a {size[1]}x{size[0]} image"
        )
    return coordinates.tobytes()
