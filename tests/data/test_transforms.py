"""Augmentations by name, the final stage, tiles and repeat-factor sampling."""

import json
from collections import Counter

import numpy as np
import pytest
import torch
from detectron2.data import transforms as T
from PIL import Image

from detr2proj import UserError, load_config
from detr2proj.data import AUGMENTATION
from detr2proj.data.loader import build_training_batches
from tests.support.datasets import open_dataset

NAMES = ["colour", "horizontal_flip", "vertical_flip", "quarter_turn", "zoom_out", "crop", "mosaic"]


@pytest.fixture(scope="module")
def rectangles_file(tmp_path_factory):
    """Ten black images with one white rectangle each. Only the first has the class "rare"."""
    directory, images, annotations = tmp_path_factory.mktemp("rectangles"), [], []
    for index in range(10):
        pixels, (x, y) = np.zeros((120, 200, 3), np.uint8), (20 + 9 * index, 10 + 5 * index)
        pixels[y : y + 40, x : x + 70] = 255
        Image.fromarray(pixels).save(directory / f"{index}.png")
        images.append(dict(id=index, file_name=f"{index}.png", height=120, width=200))
        polygon = [x, y, x + 70, y, x + 70, y + 40, x, y + 40]
        annotations.append(
            dict(id=index, image_id=index, category_id=1 + bool(index), bbox=[x, y, 70, 40], segmentation=[polygon])
        )
    categories = [dict(id=1, name="rare"), dict(id=2, name="common")]
    (directory / "labels.json").write_text(
        json.dumps(dict(images=images, annotations=annotations, categories=categories))
    )
    return directory / "labels.json"


def build_batches(file, *opts, config="dino_tiny"):
    defaults = [
        "SEED",
        1,
        "MODEL.DETR.CLASS_NAMES",
        ["rare", "common"],
        "INPUT.MIN_SIZE_TRAIN",
        (120,),
        "SOLVER.MAX_ITER",
        100,
    ]
    cfg = load_config(config, [*defaults, "INPUT.CROP.ENABLED", False, "INPUT.RANDOM_FLIP", "none", *opts])
    return build_training_batches(cfg, [open_dataset(str(file), with_masks="mask" in config)])


@pytest.mark.parametrize("config", ["dino_tiny", "ease_mask_dino_tiny"])
@pytest.mark.parametrize(
    "opts",
    [*(("INPUT.AUGMENTATIONS", [name]) for name in NAMES), ("INPUT.AUGMENTATIONS", NAMES), ("INPUT.TILE_SIZE", 80)],
    ids=str,
)
def test_targets_follow_the_pixels(rectangles_file, config, opts):
    batches, plain = (build_batches(rectangles_file, *item, config=config) for item in (opts, ()))
    changed_count = 0
    for step in range(5):
        for sample, original in zip(batches[step], plain[step], strict=True):
            is_bright, covered = (
                sample["image"].float().mean(0) > 128,
                torch.zeros(sample["image"].shape[1:], dtype=torch.bool),
            )
            for left, top, right, bottom in sample["instances"].gt_boxes.tensor.round().int().tolist():
                covered[top:bottom, left:right] = True
            regions = [covered, *([sample["instances"].gt_masks.tensor.any(0)] if "mask" in config else [])]
            assert all((region ^ is_bright).float().mean() < 0.025 for region in regions)
            changed_count += not torch.equal(sample["image"], original["image"])
    assert changed_count >= 2


def test_strong_augmentations_stop_in_the_final_stage_and_sizes_are_planned(rectangles_file):
    batches = build_batches(rectangles_file, "INPUT.STRONG_AUGMENTATIONS", NAMES, "INPUT.FINAL_STAGE_FRACTION", 0.2)
    plain = build_batches(rectangles_file)
    is_plain = [
        all(torch.equal(a["image"], b["image"]) for a, b in zip(batches[step], plain[step], strict=True))
        for step in range(76, 84)
    ]
    assert is_plain == [False] * 4 + [True] * 4
    for step in range(6):
        batches._seed_augmentation(step, 0)
        assert batches.mapper.compute_output_size(120, 200) == batches[step][0]["image"].shape[1:]
        assert torch.equal(batches[step][1]["image"], batches[step][1]["image"])


def test_custom_augmentation_is_selected_by_name(rectangles_file):
    AUGMENTATION.named("darken")(lambda cfg: T.RandomBrightness(0.5, 0.5))
    assert build_batches(rectangles_file, "INPUT.AUGMENTATIONS", ["darken"])[0][0]["image"].max() == 127
    with pytest.raises(UserError, match="cannot be 'color'. Choose from: colour"):
        build_batches(rectangles_file, "INPUT.AUGMENTATIONS", ["color"])


def test_repeat_factor_sampling_repeats_rare_classes(rectangles_file):
    opts = ["DATALOADER.SAMPLER_TRAIN", "RepeatFactorTrainingSampler", "DATALOADER.REPEAT_THRESHOLD", 0.9]
    batches = build_batches(rectangles_file, *opts, "DATALOADER.ASPECT_RATIO_GROUPING", False)
    counts = Counter(index for step in range(60) for index in batches.get_batch_indices(step).tolist())
    assert counts == {0: 30} | dict.fromkeys(range(1, 10), 10)  # sqrt(0.9 / 0.1) = 3
