import json
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from detr2proj import Predictor, UserError, load_config
from detr2proj.cli import train
from detr2proj.data import DetrDatasetMapper
from detr2proj.data.images import read_header, read_image
from tests.support.datasets import GRAYSCALE_PIXELS, open_dataset, save_with_exif_orientation
from tests.support.models import get_config_path
from tests.support.runs import build_train_arguments


@pytest.mark.parametrize(
    ("name", "image"),
    [
        *((f"{mode}.png", Image.fromarray(GRAYSCALE_PIXELS).convert(mode)) for mode in ("L", "LA", "P", "RGBA")),
        ("cmyk.tif", Image.fromarray(GRAYSCALE_PIXELS).convert("CMYK")),
        ("16_bit.png", Image.fromarray(GRAYSCALE_PIXELS.astype(np.uint16) * 257)),
        ("16_bit.tif", Image.fromarray(GRAYSCALE_PIXELS.astype(np.uint16) * 257)),
        ("rgb.webp", Image.fromarray(GRAYSCALE_PIXELS).convert("RGB")),
    ],
)
def test_read_image_returns_same_pixels_for_all_formats(name, image, tmp_path):
    image.save(tmp_path / name, lossless=True)
    pixels, size = read_image(tmp_path / name)
    assert (
        size == (4, 6)
        and pixels.dtype == np.uint8
        and (pixels == GRAYSCALE_PIXELS[..., None]).all()
        and pixels.shape[2] == 3
    )


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_read_image_applies_exif_orientation(suffix, orientation, tmp_path):
    save_with_exif_orientation(
        Image.fromarray(GRAYSCALE_PIXELS).convert("RGB"), path := tmp_path / f"image.{suffix}", orientation
    )
    (pixels, size), (height, width, header_orientation) = read_image(path), read_header(path)
    assert np.array_equal(pixels, ImageOps.exif_transpose(Image.open(path)))
    assert size == pixels.shape[:2] == ((6, 4) if orientation > 4 else (4, 6))
    assert size == ((width, height) if header_orientation > 4 else (height, width))


@pytest.mark.parametrize("exif_block", [b"Exif\0\0nonsense", b"Exif\0\0II*\0"])
def test_read_image_ignores_corrupt_exif_block(exif_block, tmp_path):
    Image.fromarray(GRAYSCALE_PIXELS).save(tmp_path / "image.png", exif=exif_block)
    assert read_image(tmp_path / "image.png")[1] == (4, 6)


def test_unrotated_annotations_require_apply_exif_false(trained_run, shapes_dataset, tmp_path):
    original_path = shapes_dataset / "images/val_0001.jpg"
    save_with_exif_orientation(Image.open(original_path), tmp_path / "turned.png", 6)
    image, annotation_ids = dict(id=1, file_name="turned.png", width=120, height=90), dict(image_id=1, category_id=1)
    contents = dict(
        images=[image], annotations=[dict(annotation_ids, bbox=[5, 5, 9, 9])], categories=[dict(id=1, name="a")]
    )
    (tmp_path / "raw.json").write_text(json.dumps(contents))
    with pytest.raises(UserError, match="turned.png.*EXIF orientation 6.*INPUT.APPLY_EXIF False"):
        open_dataset(str(tmp_path / "raw.json"))

    record = open_dataset(str(tmp_path / "raw.json"), apply_exif=False)[0]
    cfg = load_config(get_config_path("dino_tiny"), ["INPUT.APPLY_EXIF", False, "INPUT.MIN_SIZE_TEST", 0])
    assert np.array_equal(DetrDatasetMapper(cfg, False)(record)["image"].permute(1, 2, 0), Image.open(original_path))
    raw_predictor, exif_predictor = (
        Predictor(trained_run / "model_final.pth", opts=["INPUT.APPLY_EXIF", apply_exif])
        for apply_exif in (False, True)
    )
    assert torch.equal(raw_predictor(tmp_path / "turned.png", 0).scores, raw_predictor(original_path, 0).scores)
    assert exif_predictor(tmp_path / "turned.png").image_size == (120, 90)


def test_read_image_checks_pixel_limit_before_decoding(tmp_path):
    def write_png_with_declared_size(side_length):
        Image.new("L", (1, 1)).save(path := tmp_path / f"{side_length}.png")
        data = bytearray(path.read_bytes())
        data[16:24] = struct.pack(">II", side_length, side_length)
        data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
        path.write_bytes(data)
        return path

    original_limit = Image.MAX_IMAGE_PIXELS
    assert read_header(write_png_with_declared_size(15000)) == (15000, 15000, 1)
    with pytest.raises(UserError, match="20000x20000 is over the limit of 300,000,000"):
        read_image(write_png_with_declared_size(20000))
    assert original_limit == Image.MAX_IMAGE_PIXELS


@pytest.mark.parametrize("config", ["ease_dino_tiny", "ease_dino_r50"])
def test_extreme_image_sizes_train_and_evaluate(config, tmp_path):
    images, annotations = [], []
    for id_, (width, height) in enumerate([(1, 1), (3000, 2), (1, 700), (5, 4)]):
        Image.new("RGB", (width, height)).save(tmp_path / f"{id_}.png")
        images.append(dict(id=id_, file_name=f"{id_}.png"))
        annotations.append(dict(image_id=id_, category_id=1, bbox=[0, 0, width, height]))
    for split in ("train", "val"):
        contents = dict(images=images, annotations=annotations, categories=[dict(id=1, name="a")])
        (tmp_path / f"{split}.json").write_text(json.dumps(contents))
    sizes = ["INPUT.MAX_SIZE_TRAIN", 200, "INPUT.MAX_SIZE_TEST", 200]
    train(build_train_arguments(tmp_path, tmp_path / "run", *sizes, config=config, steps=6))
    log = (tmp_path / "run/log.txt").read_text()
    assert "copypaste" in log and "was skipped" not in log
