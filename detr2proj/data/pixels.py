"""Converts an image of any mode and bit depth to 8-bit RGB, preserving its contrast."""

import logging
from functools import cache

import numpy as np
from PIL import Image

logger = logging.getLogger(__name__)

_SENSOR_DEPTHS = (8, 10, 12, 14, 16)
_MIN_LEVELS = 32  # minimum value range after conversion, out of 256 levels


def convert_to_rgb(image: Image.Image, bit_depth: int = 0) -> Image.Image:
    """Converts `image` to 8-bit RGB.

    `bit_depth` is the significant bit count of 16-bit samples; 0 selects the smallest sufficient sensor depth.
    """
    if image.mode == "F":
        raise ValueError("floating-point pixels have no fixed range; save the image with 8 or 16 bits")
    if image.mode.startswith("I"):  # 16 bits, which `convert` would clip at 255
        image = Image.fromarray(reduce_bit_depth(np.asarray(image), bit_depth))
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if _is_transparency_mask(image.getchannel("A")):
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image if image.mode == "RGB" else image.convert("RGB")


def reduce_bit_depth(samples: np.ndarray, bit_depth: int) -> np.ndarray:
    samples = samples.clip(0, np.uint16(65535))
    low, high = int(samples.min()), int(samples.max())
    depth = bit_depth or next(depth for depth in _SENSOR_DEPTHS if high < 2**depth)
    if high >= 2**depth or (high - low) >> (depth - 8) < min(_MIN_LEVELS, high - low):
        _warn_of_lost_contrast(depth)
    return (samples >> (depth - 8)).clip(max=255).astype(np.uint8)


@cache  # warns once per process
def _warn_of_lost_contrast(depth: int) -> None:
    logger.warning(
        f"A 16-bit image loses most of its contrast when it is read as {depth} bits. "
        "Set INPUT.BIT_DEPTH to the sensor's depth, or rescale the images."
    )


def _is_transparency_mask(alpha: Image.Image) -> bool:
    """Returns whether `alpha` is mostly 0 or 255. Otherwise it is a data channel, such as near infrared."""
    counts = alpha.histogram()
    return counts[255] > 0 and counts[0] + counts[255] > sum(counts) / 2
