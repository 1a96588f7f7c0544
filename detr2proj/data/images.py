"""Reads image files as RGB arrays, with the EXIF orientation applied."""

import base64
import io
import json
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image
from PIL.ImageFile import ImageFile
from PIL.TiffImagePlugin import TiffImageFile

from ..errors import UserError
from .pixels import convert_to_rgb, reduce_bit_depth

MAX_PIXELS = 300_000_000
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm", ".avif")

_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_INVERSE_ORIENTATIONS = {6: 8, 8: 6}  # every other orientation is its own inverse
_pixel_limit_lock = threading.RLock()


@contextmanager
def _open_image(path: str | Path) -> Iterator[Image.Image]:
    """Opens `path` with MAX_PIXELS in place of Pillow's pixel limit, which some phone cameras exceed."""
    with _pixel_limit_lock:
        pillow_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            with Image.open(_read_embedded_image(path) if str(path).lower().endswith(".json") else path) as image:
                _check_pixel_count(image)
                yield image
        except (OSError, SyntaxError, ValueError, EOFError) as error:
            raise UserError(f"Cannot read the image '{path}': {error}") from error
        finally:
            Image.MAX_IMAGE_PIXELS = pillow_limit


def _check_pixel_count(image: Image.Image) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"{image.width}x{image.height} is over the limit of {MAX_PIXELS:,} pixels")


def _read_embedded_image(path: str | Path) -> io.BytesIO:
    """Returns the image bytes in the `imageData` field of a labelme file."""
    contents = json.loads(Path(path).read_bytes())
    if not (isinstance(contents, dict) and isinstance(contents.get("imageData"), str)):
        raise ValueError("the JSON file has no imageData field")
    return io.BytesIO(base64.b64decode(contents["imageData"]))


def _read_orientation(image: Image.Image) -> int:
    """Reads the EXIF orientation from the header only. `PngImageFile.getexif` would decode the whole image."""
    try:
        if isinstance(image, TiffImageFile):
            tag = image.tag_v2.get(ExifTags.Base.Orientation)
        else:
            tag = Image.Image.getexif(image).get(ExifTags.Base.Orientation) if "exif" in image.info else None
    except (SyntaxError, struct.error):  # a corrupt EXIF block is ignored, as in image viewers
        return 1
    return tag if tag in _TRANSPOSITIONS else 1


def read_header(path: str | Path) -> tuple[int, int, int]:
    """Returns the stored height and width, and the EXIF orientation. Orientations 5 to 8 swap the two sides."""
    with _open_image(path) as image:
        orientation = _read_orientation(image)
        is_swapped = isinstance(image, TiffImageFile) and orientation >= 5  # Pillow reports a TIFF's oriented size
        return (image.width, image.height, orientation) if is_swapped else (image.height, image.width, orientation)


def _count_pages(image: Image.Image) -> int:
    """Returns the number of TIFF pages or animation frames. The extra frames of an MPO JPEG are only previews."""
    return 1 if image.format == "MPO" else getattr(image, "n_frames", 1)


def count_pages(path: str | Path) -> int:
    with _open_image(path) as image:
        return _count_pages(image)


def read_pages(path: str | Path, apply_exif: bool, bit_depth: int) -> Iterator[np.ndarray]:
    with _open_image(path) as image:
        for page in range(_count_pages(image)):
            image.seek(page)
            _check_pixel_count(image)
            yield convert_to_pixels(image, 0, apply_exif, bit_depth)[0]


def read_image(
    path: str | Path, shrink_to: int = 0, apply_exif: bool = True, bit_depth: int = 0
) -> tuple[np.ndarray, tuple[int, int]]:
    with _open_image(path) as image:
        return convert_to_pixels(image, shrink_to, apply_exif, bit_depth)


def compute_downscaled_size(size: tuple[int, int], shrink_to: int) -> tuple[int, int]:
    scale = shrink_to / min(size) if 0 < shrink_to < min(size) else 1
    return round(size[0] * scale), round(size[1] * scale)


def convert_to_pixels(
    image: Image.Image, shrink_to: int = 0, apply_exif: bool = True, bit_depth: int = 0
) -> tuple[np.ndarray, tuple[int, int]]:
    """Returns pixels [height, width, 3] with a short side of at most `shrink_to`, and the original (height, width)."""
    (width, height), orientation = image.size, _read_orientation(image)
    if isinstance(image, TiffImageFile):  # Pillow applies a TIFF's orientation on load
        orientation = 1 if apply_exif else _INVERSE_ORIENTATIONS.get(orientation, orientation)
    elif not apply_exif:
        orientation = 1
    image = _decode_16_bit_rgb(image, bit_depth)
    if (target_size := compute_downscaled_size(image.size, shrink_to)) != image.size:
        image.draft(None, target_size)  # JPEG decoding is much faster at a reduced scale
        image = convert_to_rgb(image, bit_depth).resize(target_size, Image.Resampling.BILINEAR)
    image = convert_to_rgb(image, bit_depth)
    if orientation in _TRANSPOSITIONS:
        image = image.transpose(_TRANSPOSITIONS[orientation])
    return np.asarray(image), (width, height) if orientation >= 5 else (height, width)


def _decode_16_bit_rgb(image: Image.Image, bit_depth: int) -> Image.Image:
    """Decodes 16-bit RGB with OpenCV. Pillow keeps only the high byte, which is nearly black for 12-bit data."""
    if not (isinstance(image, ImageFile) and image.tile and "RGB;16" in str(image.tile[0].args) and image.fp):
        return image
    import cv2

    image.fp.seek(0)
    page_range = (image.tell(), image.tell() + 1)
    _, pages = cv2.imdecodemulti(np.frombuffer(image.fp.read(), np.uint8), cv2.IMREAD_UNCHANGED, range=page_range)
    if not pages or pages[0].shape != (image.height, image.width, 3):
        return image
    return Image.fromarray(reduce_bit_depth(pages[0][..., ::-1], bit_depth))
