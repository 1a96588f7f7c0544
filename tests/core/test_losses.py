"""Loss and matcher behaviour that the parity tests do not cover: Stable-DINO options and extreme inputs."""

import math

import pytest
import torch
from torchvision.ops import sigmoid_focal_loss

from detr2proj.core.boxes import compute_iou, convert_to_corners
from detr2proj.core.losses.class_losses import FocalLoss, PositionSupervisedLoss
from detr2proj.core.structures import ClassTargets, Output, Predictions, QueryGroup
from detr2proj.modeling.build import build_criterion
from tests.support.models import (
    build_single_target,
    build_small_config,
    build_small_model,
    generate_images,
    generate_targets,
)


def build_matcher(settings=None):
    return build_criterion(build_small_config("dino_r50", settings)).matcher


@pytest.mark.parametrize(("alpha", "gamma"), [(0.25, 2.0), (0.6, 0.5), (0.5, 0.0), (0.1, 3.0)])
def test_focal_loss_and_cost_match_torchvision(alpha, gamma):
    cfg = build_small_config("dino_r50", {"LOSS.FOCAL_ALPHA": alpha, "LOSS.FOCAL_GAMMA": gamma})
    class_loss, logits, labels = (
        build_criterion(cfg).class_loss,
        torch.randn(1, 2, 6, 4),
        torch.randint(-1, 4, (1, 2, 6)),
    )
    one_hot = (labels[..., None] == torch.arange(4)).float()
    expected = sigmoid_focal_loss(logits, one_hot, alpha, gamma, "sum") / 3
    torch.testing.assert_close(class_loss(logits, ClassTargets(labels), torch.tensor(3.0))[0], expected)
    positive, negative = (sigmoid_focal_loss(logits, torch.full_like(logits, label), alpha, gamma) for label in (1, 0))
    torch.testing.assert_close(class_loss.cost(logits.sigmoid()), positive - negative)
    saturated = (200 * logits.sign()).requires_grad_()
    assert (
        torch.autograd.grad(class_loss(saturated, ClassTargets(labels), torch.tensor(3.0)), saturated)[0]
        .isfinite()
        .all()
    )


def test_position_supervised_targets_are_squared_ious_rescaled_per_image():
    labels, logits, object_count = torch.tensor([[[0, 0], [0, -1]]]), torch.zeros(1, 2, 2, 1), torch.tensor(3.0)
    loss = PositionSupervisedLoss()(logits, ClassTargets(labels, torch.tensor([[[0.8, 0.4], [0.3, 0]]])), object_count)
    # At q = 1/2 every cross-entropy is ln 2. The targets are 1, 1/4 and 1, and one query is negative.
    expected = (0.25 * (0.5**2 + 0.25**2 + 0.5**2) + 0.75 * 0.5**2) * math.log(2) / 3
    assert loss.item() == pytest.approx(expected)
    hard_targets = ClassTargets(labels)
    assert PositionSupervisedLoss()(logits, hard_targets, object_count) == FocalLoss()(
        logits, hard_targets, object_count
    )


def test_position_modulated_cost_matches_formula():
    boxes = torch.tensor([[[0.3, 0.5, 0.2, 0.2], [0.5, 0.5, 0.2, 0.2]]])  # GIoU 1/2 and 0 with the object
    target = build_single_target(0, [0.3, 0.5, 0.2, 0.1])
    boxes[0, 1, 3] = 0.1
    matcher = build_matcher({"LOSS.TERMS": ["ce"], "MATCHER.CLASS": 1, "MATCHER.POSITION_MODULATED": True})
    costs = matcher.compute_costs(Predictions(torch.full((1, 1, 2, 1), 0.6).logit(), boxes[None]), target)
    torch.testing.assert_close(costs.flatten(), FocalLoss().cost(0.6 * torch.tensor([1, 0.5 / 0.75]).sqrt()))


@pytest.mark.parametrize("non_finite_value", [math.nan, math.inf])
@pytest.mark.parametrize("index", [(0, 0, 0), ...])
def test_matcher_assigns_all_targets_with_non_finite_costs(non_finite_value, index):
    boxes = torch.rand(1, 1, 5, 4)
    boxes[index] = non_finite_value
    assignment = build_matcher()(Predictions(torch.zeros(1, 1, 5, 5), boxes), generate_targets((3,)))
    assert assignment.valid.all() and assignment.target[0].tolist() == [0, 1, 2] and len(assignment.query.unique()) == 3
    assert index is ... or 0 not in assignment.query


@pytest.mark.parametrize("name", ["detr_r50", "dino_r50", "stable_dino_r50"])
def test_extreme_logits_and_zero_area_boxes_produce_finite_gradients(name):
    logits = (60000.0 * torch.randn(1, 4, 6).sign()).requires_grad_()
    boxes = torch.tensor([0.5, 0.5, 0.0, 0.0]).repeat(1, 4, 1).requires_grad_()
    output = Output([Predictions(logits, boxes)], (QueryGroup("", slice(0, 4)),))
    targets = build_single_target(1, [0.5, 0.5, 1e-3, 1e-3])
    total = sum(build_small_model(name).criterion(output, targets, torch.tensor(1.0)).values())
    assert all(x.isfinite().all() for x in (total, *torch.autograd.grad(total, (logits, boxes))))


@pytest.mark.parametrize("name", ["detr_r50", "dino_r50"])
def test_detections_exclude_unused_coco_channels(name):
    model = build_small_model(name, {"NUM_CLASSES": 80}).eval()
    bias = model.transformer.decoder.heads.classes[0].bias.data
    bias[[0, 12, 83]], bias[90] = 20, 15  # 3 unused category ids, and id 90 (toothbrush)
    instances = model([{"image": generate_images()[0]}])[0]["instances"]
    assert instances.pred_classes[:12].tolist() == [79] * 12


def test_stable_dino_denoising_has_weight_one_iou_targets_and_no_negative_shift():
    model, targets = build_small_model("stable_dino_r50", {"DENOISING.NUM": 2}), generate_targets((2,))
    output = model.run_on_images(generate_images()[:1], targets)
    group, num_objects = output.layers[-1].slice_queries(output.groups[1].span), torch.tensor(2.0)
    labels = torch.cat([targets.labels, torch.full((1, 2), -1)], 1)
    iou = torch.cat([compute_iou(group.boxes[:, :2], targets.boxes), torch.zeros(1, 2)], 1)
    expected = PositionSupervisedLoss()(group.logits[None], ClassTargets(labels[None], iou[None]), num_objects)
    assert model.criterion(output, targets, num_objects)["loss_ce_dn"].item() == pytest.approx(expected.item())

    boxes = torch.tensor([0.5, 0.5, 0.2, 0.2]).expand(1, 500, 4)
    negatives = model.transformer.denoising._add_box_noise(boxes, torch.ones(500, dtype=torch.bool))
    assert 0.09 < (convert_to_corners(negatives) - convert_to_corners(boxes)).abs().max() < 0.1001
