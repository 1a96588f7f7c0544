import numpy as np
import pytest
import torch
from detectron2.structures import BitMasks, Boxes, Instances
from scipy import ndimage

from detr2proj import UserError
from detr2proj.engine.tiling import check_tiling, detect_in_tiles, list_tiles


def detect_components(pixels):
    """Detects each white region that is at least 4% of the image's width. A larger region has a higher score."""
    labels, count = ndimage.label(pixels[..., 0])
    masks = torch.from_numpy(labels == np.arange(1, count + 1)[:, None, None])
    scores = 0.5 + masks.sum((1, 2)) / 1e5
    instances = Instances(
        pixels.shape[:2], pred_masks=masks, scores=scores, pred_classes=torch.zeros(count, dtype=torch.int64)
    )
    instances.pred_boxes = BitMasks(masks).get_bounding_boxes()
    return instances[instances.pred_boxes.tensor[:, 2] - instances.pred_boxes.tensor[:, 0] >= 0.04 * pixels.shape[1]]


def test_tiles_overlap_and_end_at_the_border():
    assert [(rows.start, rows.stop, columns.start) for rows, columns in list_tiles(90, 250, 100)] == [
        (0, 90, x) for x in (0, 80, 150)
    ]
    with pytest.raises(UserError, match="the limit is 10000"):
        list_tiles(10_000, 10_000, 32)
    with pytest.raises(UserError, match="at least 32 pixels"):
        check_tiling(None, 16)


def test_cut_objects_are_joined_with_their_masks():
    pixels, corners = np.zeros((180, 1000, 3), np.uint8), [(70, 10, 105, 30), (300, 70, 310, 110), (500, 130, 800, 170)]
    for left, top, right, bottom in corners:
        pixels[top:bottom, left:right] = 255
    assert len(detect_components(pixels)) == 1
    joined = detect_in_tiles(detect_components, pixels, 100, merges_boxes=True)
    assert sorted(map(tuple, joined.pred_boxes.tensor.tolist())) == corners
    assert torch.equal(joined.pred_masks.sum(0), torch.from_numpy(pixels[..., 0] > 0).long())
    suppressed = detect_in_tiles(detect_components, pixels, 100, merges_boxes=False, limit=4)
    assert len(suppressed) == 4 and suppressed.pred_boxes.tensor[0].tolist() == list(corners[2])
    assert len(detect_in_tiles(detect_components, 0 * pixels, 100, merges_boxes=True).pred_masks) == 0


def test_nested_detections_of_one_tile_stay_separate():
    def detect_nested_boxes(pixels):
        boxes = torch.tensor([[0, 0, 30, 30], [5, 5, 15, 15.0]])[: 2 * int(pixels[0, 0, 0])]
        return Instances(
            pixels.shape[:2],
            pred_boxes=Boxes(boxes),
            scores=torch.ones(len(boxes)),
            pred_classes=torch.zeros(len(boxes)),
        )

    pixels = np.zeros((100, 200, 3), np.uint8)
    pixels[0, 0] = 1
    assert detect_in_tiles(detect_nested_boxes, pixels, 100, merges_boxes=True).pred_boxes.area().tolist() == [900, 100]
