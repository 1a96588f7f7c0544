"""D-FINE's edge distributions, its pooled pairs, and the IoU-aware class losses."""

import math

import pytest
import torch

from detr2proj.core.heads.distribution import Bins, DistributionPredictions, move_edges
from detr2proj.core.losses.class_losses import IouAwareLoss, MatchabilityAwareLoss, VarifocalLoss
from detr2proj.core.losses.distribution_terms import BinTerm, SelfDistillationTerm
from detr2proj.core.losses.pooling import pool_assignments
from detr2proj.core.structures import Assignment, ClassTargets
from tests.support.models import (
    build_single_target,
    build_small_model,
    generate_records,
    generate_targets,
    perturb_parameters,
)


def test_distribution_losses_equal_official_values():
    angles = torch.arange(396.0).view(1, 3, 4, 33)
    bin_logits = torch.stack([0 * angles, 3 * angles.sin(), 3 * angles.cos()])  # the preliminary output comes first
    base_boxes = torch.tensor([0.5, 0.5, 0.4, 0.2]).expand(3, 1, 3, 4)
    boxes = move_edges(base_boxes, bin_logits.softmax(-1), Bins().compute_values())
    assert boxes[1, 0, 0].tolist() == pytest.approx([0.513237, 0.500647, 0.402799, 0.194302], abs=1e-6)
    predictions = DistributionPredictions(torch.zeros(3, 1, 3, 2), boxes, bin_logits, base_boxes)
    first = torch.zeros(1, 1, 1, dtype=torch.int64)
    arguments = predictions, build_single_target(0, [0.55, 0.45, 0.5, 0.1]), Assignment(first, first[0], first == 0), 1
    assert BinTerm("bins", 1, Bins()).compute_loss(*arguments)["bins"][0].item() == pytest.approx(11.50298, abs=1e-4)
    distillation = SelfDistillationTerm("distillation", 1).compute_loss(*arguments)["distillation"]
    assert distillation.tolist() == pytest.approx([2.03529, 0], abs=1e-5)


def test_pooling_keeps_each_querys_most_frequent_object():
    layers = Assignment(
        torch.tensor([[[0, 1, 3]], [[1, 2, 3]], [[1, 0, 3]]]),
        torch.arange(3)[None],
        torch.tensor([True, True, False]).expand(3, 1, 3),
    )
    proposals = Assignment(torch.tensor([[[4, 0, 3]]]), torch.arange(3)[None], layers.valid[:1])
    union = pool_assignments([layers, proposals], generate_targets([3]), query_count=5)
    assert union.valid.flatten().tolist() == [True, True, True, False, True]
    assert union.target[union.valid[0]].tolist() == [1, 0, 1, 0]


def test_pooling_changes_box_losses_but_not_class_or_denoising_box_losses():
    records, losses = generate_records(), []
    for pools_pairs in (True, False):
        losses.append(perturb_parameters(build_small_model("dfine_n", {"LOSS.POOL_PAIRS": pools_pairs}), 0.1)(records))
    changed = {name for name, loss in losses[0].items() if not torch.allclose(loss, losses[1][name])}
    assert {"loss_bbox", "loss_giou_0", "loss_distillation_1", "loss_bbox_interm"} <= changed
    assert not changed & {"loss_ce", "loss_ce_interm", "loss_bbox_dn", "loss_bins_dn"}
    assert "loss_ce_0" in losses[0] and "loss_bins_0" not in losses[0]


def compute_entropy(probability, target):
    return -target * math.log(probability) - (1 - target) * math.log(1 - probability)


@pytest.mark.parametrize(
    ("loss", "positive", "negative"),
    [
        (VarifocalLoss(), 0.6 * compute_entropy(0.7, 0.6), 0.75 * 0.2**2 * compute_entropy(0.2, 0)),
        (MatchabilityAwareLoss(), compute_entropy(0.7, 0.6**1.5), 0.2**1.5 * compute_entropy(0.2, 0)),
        (IouAwareLoss(), compute_entropy(0.7, 0.7**0.25 * 0.6**0.75), 0.2**2 * compute_entropy(0.2, 0)),
    ],
)
def test_class_loss_equals_its_formula(loss, positive, negative):
    targets = ClassTargets(torch.tensor([[[0]]]), torch.tensor([[[0.6]]]))
    assert loss(torch.tensor([[[[0.7, 0.2]]]]).logit(), targets, 2).item() == pytest.approx(
        (positive + negative) / 2, rel=1e-5
    )
