"""The mask code that the parity cases do not cover."""

import pytest
import torch

from detr2proj.core.losses.mask_terms import RegionMaskTerm
from detr2proj.core.masks.dot_product import BoxPrior
from detr2proj.core.masks.instances import (
    ImageSizes,
    compute_mask_crops,
    compute_mask_scores,
    paste_mask_crops,
    resize_logits,
)
from detr2proj.core.structures import Assignment, Predictions
from tests.support.models import build_small_model, generate_records


def test_box_prior_starts_as_inscribed_ellipse_and_crops_only_in_inference():
    prior, boxes, hidden = BoxPrior(8), torch.tensor([[[0.5, 0.25, 0.42, 0.2]]]), torch.randn(1, 1, 8)
    x, y = (torch.arange(50) + 0.5) / 50, (torch.arange(40)[:, None] + 0.5) / 40
    ellipse = ((x - 0.5) / 0.21) ** 2 + ((y - 0.25) / 0.1) ** 2 < 1
    assert torch.equal(prior(torch.zeros(1, 1, 40, 50), hidden, boxes)[0, 0] > 0, ellipse)
    logits = torch.full((1, 1, 40, 50), 100.0)
    assert (prior(logits, hidden, boxes) > 0).all()
    rows, columns = (prior.eval()(logits, hidden, boxes)[0, 0] > 0).nonzero().T
    assert (rows.min(), rows.max(), columns.min(), columns.max()) == (4, 15, 12, 37)


class TargetMaskDecoder:
    """`hidden` holds the index of the target whose mask each query predicts."""

    def __init__(self, masks):
        self.logits = 40 * masks.float() - 20

    def compute_logits(self, hidden, boxes):
        return self.logits[torch.arange(len(hidden))[:, None], hidden[..., 0]]


def test_region_term_compares_each_query_with_its_assigned_mask():
    targets = build_small_model("ease_mask_dino_tiny").task.collate_records(generate_records((3, 2))).targets
    slots = torch.arange(3).expand(2, -1)
    query = torch.stack([slots, slots.roll(1, 1), slots.roll(1, 1)])
    hidden = torch.stack([slots, slots.roll(-1, 1), slots])[..., None]  # correct in the first two layers only
    predictions = Predictions(
        hidden, torch.zeros(3, 2, 3, 4), hidden=hidden, mask_decoder=TargetMaskDecoder(targets.masks)
    )
    assignment = Assignment(query, slots, targets.valid.expand(3, -1, -1))
    losses = RegionMaskTerm(1, 1).compute_loss(predictions, targets, assignment, torch.tensor(5.0))
    assert (losses["dice"][:2] < 0.05).all() and losses["dice"][2] > 0.5
    assert (10 * losses["mask"][:2] < losses["mask"][2]).all()


@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
@pytest.mark.parametrize("output_size", [(50, 70), (211, 333), (7, 9)])
def test_mask_crops_equal_resized_logits(output_size, mode):
    sizes, logits = (
        ImageSizes((64, 96), (50, 70), output_size),
        torch.randn(9, 16, 24) - torch.arange(9)[:, None, None] / 2,
    )
    expected = torch.cat([*resize_logits(logits, sizes, mode)])
    crops, scores = compute_mask_crops(logits, sizes, mode, rescore=True)
    assert torch.equal(paste_mask_crops(crops, output_size, logits.device), expected > 0)
    torch.testing.assert_close(scores, compute_mask_scores(expected))
