"""Bit depths, extra channels, orientation and multi-page TIFF files."""

import json

import cv2
import numpy as np
import pytest
from PIL import Image

from detr2proj.data import pixels as pixel_conversion
from detr2proj.data.images import read_image
from tests.support.datasets import GRAYSCALE_PIXELS, save_with_exif_orientation
from tests.support.runs import run_predict_command

COLOR_PIXELS = np.stack([GRAYSCALE_PIXELS, GRAYSCALE_PIXELS[::-1], 255 - GRAYSCALE_PIXELS], -1)


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("bit_depth", [10, 12, 14, 16])
@pytest.mark.parametrize("expected", [np.dstack([GRAYSCALE_PIXELS] * 3), COLOR_PIXELS], ids=["grey", "colour"])
def test_read_image_scales_detected_bit_depth_to_uint8(expected, bit_depth, suffix, tmp_path):
    samples = (COLOR_PIXELS[..., ::-1] if expected is COLOR_PIXELS else GRAYSCALE_PIXELS).astype(np.uint16) << (
        bit_depth - 8
    )
    cv2.imwrite(path := str(tmp_path / f"sensor.{suffix}"), samples)
    assert np.array_equal(read_image(path)[0], expected)


def test_read_image_uses_explicit_bit_depth_and_warns_of_contrast_loss(tmp_path, monkeypatch):
    monkeypatch.setattr(pixel_conversion, "_warn_of_lost_contrast", (depths := []).append)
    Image.fromarray(GRAYSCALE_PIXELS.astype(np.uint16) << 4).save(tmp_path / "sensor.png")
    assert np.array_equal(
        read_image(tmp_path / "sensor.png", bit_depth=16)[0][..., 0], GRAYSCALE_PIXELS >> 4
    ) and depths == [16]


def test_read_image_drops_fourth_band_and_composites_alpha_on_white(tmp_path):
    Image.fromarray(np.dstack([COLOR_PIXELS, GRAYSCALE_PIXELS])).save(tmp_path / "aerial.tif")
    Image.fromarray(np.dstack([COLOR_PIXELS, np.uint8(255) * (GRAYSCALE_PIXELS > 50)])).save(tmp_path / "cut_out.png")
    assert np.array_equal(read_image(tmp_path / "aerial.tif")[0], COLOR_PIXELS)
    assert np.array_equal(
        read_image(tmp_path / "cut_out.png")[0], np.where(GRAYSCALE_PIXELS[..., None] > 50, COLOR_PIXELS, 255)
    )


@pytest.mark.parametrize("orientation", range(1, 9))
def test_read_image_ignores_tiff_orientation_without_apply_exif(orientation, tmp_path):
    save_with_exif_orientation(Image.fromarray(COLOR_PIXELS), tmp_path / "scan.tif", orientation)
    pixels, size = read_image(tmp_path / "scan.tif", apply_exif=False)
    assert np.array_equal(pixels, COLOR_PIXELS) and size == (4, 6)


def test_predict_processes_all_tiff_pages(trained_run, tmp_path):
    first_page, *other_pages = (Image.new("RGB", (40 + page, 30)) for page in range(3))
    first_page.save(tmp_path / "scan.tif", save_all=True, append_images=other_pages)
    run_predict_command(trained_run / "model_final.pth", tmp_path / "out", tmp_path / "scan.tif")
    records = [json.loads(path.read_text()) for path in (tmp_path / "out").glob("*.json")]
    assert sorted((record["page"], record["width"]) for record in records) == [(1, 40), (2, 41), (3, 42)]
