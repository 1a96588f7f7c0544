import numpy as np
import pytest
import torch
from detectron2.data import transforms as T
from detectron2.structures import BoxMode
from PIL import Image

from detr2proj import load_config
from detr2proj.data import DetrDatasetMapper
from detr2proj.data.augmentation import Resize, build_augmentations
from tests.support.datasets import open_dataset
from tests.support.models import get_config_path


def test_crop_can_remove_all_boxes(shapes_dataset):
    record = open_dataset(str(shapes_dataset / "val.json"))[0]
    record["annotations"] = [dict(bbox=[0, 0, 2, 2], bbox_mode=BoxMode.XYWH_ABS, category_id=0)]
    mapper = DetrDatasetMapper(load_config("ease_dino_tiny"), is_train=True)
    np.random.seed(0)
    assert {len(mapper(record)["instances"]) for _ in range(12)} == {0, 1}


@pytest.mark.parametrize(
    ("size", "expected"),
    [((480, 640), (800, 1066)), ((640, 427), (1199, 800)), ((281, 500), (749, 1332)), ((1, 9000), (1, 1333))],
)
def test_resize_truncates_long_side(size, expected):
    transform = Resize([800], 1333).get_transform(np.empty(size))
    assert (transform.new_h, transform.new_w) == expected


def test_augmentation_matches_published_distribution(monkeypatch):
    monkeypatch.setattr(T.ResizeTransform, "apply_image", lambda t, _: np.empty((t.new_h, t.new_w, 3), np.uint8))
    np.random.seed(0)
    augment = T.AugmentationList(build_augmentations(load_config(get_config_path("ease_dino_r50")), is_train=True))
    samples = [augment(T.AugInput(np.empty((480, 720, 3), np.uint8))).transforms for _ in range(2000)]
    assert np.mean([isinstance(sample[0], T.HFlipTransform) for sample in samples]) == pytest.approx(0.5, abs=0.04)
    cropped = [
        sample[-3:-1] for sample in samples if any(isinstance(transform, T.CropTransform) for transform in sample)
    ]
    assert len(cropped) / len(samples) == pytest.approx(0.5, abs=0.04)
    assert {resize.new_h for resize, _ in cropped} == {400, 500, 600}
    assert all(384 <= crop.h <= resize.new_h and 384 <= crop.w <= 600 for resize, crop in cropped)
    assert min(crop.w for _, crop in cropped) < 390 and max(crop.w for _, crop in cropped) > 594
    assert abs(np.corrcoef([(crop.h, crop.w) for _, crop in cropped], rowvar=False)[0, 1]) < 0.1
    assert {min(sample[-1].new_h, sample[-1].new_w) for sample in samples} == set(range(480, 801, 32))
    assert max(max(sample[-1].new_h, sample[-1].new_w) for sample in samples) <= 1333


@pytest.mark.parametrize(("name", "scale"), [("ease_dino_r50", 1), ("ease_dino_tiny", 1), ("ease_dino_tiny", 4)])
def test_augmented_boxes_align_with_object_pixels(name, scale, tmp_path):
    boxes = scale * np.array([[10, 20, 90, 70], [300, 200, 150, 100], [200, 30, 60, 120]])
    pixels = np.zeros((320 * scale, 480 * scale, 3), np.uint8)
    for channel, (x, y, width, height) in enumerate(boxes):
        pixels[y : y + height, x : x + width, channel] = 255
    Image.fromarray(pixels).save(tmp_path / "image.png")
    objects = [dict(bbox=box, category_id=channel) for channel, box in enumerate(boxes.tolist())]
    objects += [dict(bbox=[5, 5, 0, 9], category_id=3), dict(bbox=[0, 0, 400, 300], category_id=4, iscrowd=1)]
    annotations = [annotation | dict(bbox_mode=BoxMode.XYWH_ABS) for annotation in objects]
    record = dict(file_name=str(tmp_path / "image.png"), height=320 * scale, width=480 * scale, annotations=annotations)

    mapper = DetrDatasetMapper(load_config(get_config_path(name)), is_train=True)
    np.random.seed(0)
    for _ in range(30):
        mapped = mapper(record)
        box_by_class = dict(zip(mapped["instances"].gt_classes.tolist(), mapped["instances"].gt_boxes, strict=True))
        assert set(box_by_class) <= {0, 1, 2}
        for channel, channel_mask in enumerate(mapped["image"] > 127):
            if channel_mask.any():
                ys, xs = channel_mask.nonzero(as_tuple=True)
                visible_box = torch.stack([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1])
                assert (box_by_class[channel] - visible_box).abs().max() <= 1.5
            elif channel in box_by_class:
                assert (box_by_class[channel][2:] - box_by_class[channel][:2]).min() < 2
