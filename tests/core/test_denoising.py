import pytest
import torch

from detr2proj.core.boxes import compute_generalized_iou, convert_to_corners
from detr2proj.core.groups.attention_mask import build_attention_mask
from detr2proj.core.groups.denoising import Denoising
from detr2proj.core.structures import Queries, QueryGroup
from detr2proj.modeling.tasks.collate import pad_targets
from tests.support.models import (
    build_single_target,
    build_small_model,
    generate_images,
    generate_targets,
    perturb_parameters,
    unpad_targets,
)

MAIN_QUERY_COUNT = 4


def build_denoising_queries(targets, num_pairs=100, label_noise=0.5, box_noise=1.0):
    """Returns the module, the queries, and content and boxes as [image, block, positive or negative, slot, ...]."""
    module = Denoising(
        dim=8, num_channels=91, num_pairs=num_pairs, label_noise=label_noise, box_noise=box_noise, eps=1e-3
    )
    batch_size = len(targets.counts)
    main_queries = Queries(
        torch.ones(batch_size, MAIN_QUERY_COUNT, 8),
        None,
        torch.rand(batch_size, MAIN_QUERY_COUNT, 4),
        groups=(QueryGroup("", slice(0, MAIN_QUERY_COUNT)),),
    )
    queries = module(main_queries, targets)
    group = queries.groups[1]
    layout, slots = (int(group.repeats), 2, int(targets.counts.max())), (queries.content, queries.reference)
    return module, queries, *(x[:, group.span][:, group.assignment.active].unflatten(1, layout) for x in slots)


@pytest.mark.parametrize(("counts", "block_count"), [((3, 7), 14), ((1, 0), 100), ((100,), 1), ((130, 2), 1)])
def test_block_count_depends_on_max_object_count(counts, block_count):
    _, queries, *_ = build_denoising_queries(generate_targets(counts))
    assert queries.groups[1].repeats == block_count
    assert queries.groups[1].assignment.active.sum() == 2 * max(counts) * block_count
    assert queries.content.shape[1] == MAIN_QUERY_COUNT + 2 * max(100, *counts)


def test_zero_noise_copies_targets_and_pads_unused_slots():
    targets = generate_targets((1, 3))
    module, _, content, boxes = build_denoising_queries(targets, label_noise=0, box_noise=0)
    for image, (labels, target_boxes) in enumerate(unpad_targets(targets)):
        count = len(labels)
        assert (content[image, :, :, :count] == module.label_embedding[labels]).all()
        assert torch.allclose(boxes[image, :, :, :count], target_boxes, atol=1e-6)
    assert (content[0, :, :, 1:] == 0).all() and (boxes[0, :, :, 1:] == 0.5).all()


def test_label_noise_resamples_25_percent_from_all_classes():
    module, _, content, _ = build_denoising_queries(build_single_target(7, [0.4] * 4), num_pairs=8000)
    labels = torch.cdist(content[0, :, :, 0], module.label_embedding[None]).argmin(-1)
    assert (labels != 7).float().mean(0).tolist() == pytest.approx([0.25 * 90 / 91] * 2, abs=0.015)
    assert len(labels.unique()) == 91


def test_box_noise_shifts_corners_independently_within_bounds():
    box = torch.tensor([[0.5, 0.5, 0.2, 0.1]])
    *_, boxes = build_denoising_queries(build_single_target(0, box[0].tolist()), num_pairs=8000)
    displacements = (convert_to_corners(boxes[0, :, :, 0]) - convert_to_corners(box)) / (box[:, 2:].tile(2) / 2)
    positive, negative = displacements.unbind(1)
    assert positive.abs().max() < 1.001 and positive.abs().mean(0).tolist() == pytest.approx([0.5] * 4, abs=0.02)
    assert (torch.corrcoef(positive.T) - torch.eye(4)).abs().max() < 0.05
    # Where opposite corners cross, the size is clamped to `eps`.
    negative = negative[(boxes[0, :, 1, 0, 2:] > 0.002).all(-1)]
    assert 0.999 < negative.abs().min() < 1.01 and 1.99 < negative.abs().max() < 2.001
    assert ((boxes >= 0.0009) & (boxes <= 1)).all()


def test_noised_boxes_are_clamped_to_image():
    *_, boxes = build_denoising_queries(build_single_target(0, [0.1, 0.9, 0.2, 0.2]), num_pairs=500)
    assert convert_to_corners(boxes).min() > -0.002 and convert_to_corners(boxes).max() < 1.002


def test_attention_mask_isolates_denoising_blocks():
    _, queries, *_ = build_denoising_queries(generate_targets((1,)), num_pairs=2)
    expected = ["....xxxx"] * MAIN_QUERY_COUNT + ["......xx"] * 2 + ["....xx.."] * 2
    assert build_attention_mask(queries.groups, "cpu").tolist() == [[mark == "x" for mark in row] for row in expected]


def test_denoising_loss_assigns_positives_and_normalises_by_objects_times_blocks():
    model = build_small_model("dino_r50", {"DENOISING.NUM": 7})
    targets = generate_targets((1, 3))
    output = model.run_on_images(generate_images(), targets)
    losses = model.criterion(output, targets, torch.tensor(4.0))
    for layer, suffix in zip(output.layers, ("_0_dn", "_1_dn", "_dn"), strict=True):
        group = layer.slice_queries(output.groups[1].span).slice_queries(slice(12))  # the last two slots are inactive
        one_hot_targets, l1, giou = torch.zeros_like(group.logits), 0, 0
        for image, (labels, target_boxes) in enumerate(unpad_targets(targets)):
            for block in range(2):
                slots = 6 * block + torch.arange(len(labels))
                one_hot_targets[image, slots, labels] = 1
                l1 += (group.boxes[image, slots] - target_boxes).abs().sum()
                giou += (1 - compute_generalized_iou(group.boxes[image, slots], target_boxes)).sum()
        q = group.logits.sigmoid()
        focal = torch.where(one_hot_targets == 1, -0.25 * (1 - q) ** 2 * q.log(), -0.75 * q**2 * (1 - q).log()).sum()
        actual = [losses[f"loss_{term}{suffix}"].item() for term in ("ce", "bbox", "giou")]
        assert actual == pytest.approx([focal.item() / 8, 5 * l1.item() / 8, 2 * giou.item() / 8], rel=1e-5)


@pytest.mark.parametrize("name", ["dino_r50", "ease_dino_r50", "ease_h_detr_r50"])
def test_extra_query_groups_preserve_main_predictions(name):
    model, images = build_small_model(name, {"ONE_TO_MANY.NUM": 9}), generate_images()
    perturb_parameters(model.transformer)
    main_only, with_groups = model.run_on_images(images), model.run_on_images(images, generate_targets((2, 4)))
    assert with_groups.layers[-1].boxes.shape[1] > 12
    for expected, actual in zip(main_only.layers, with_groups.layers, strict=True):
        torch.testing.assert_close(expected.logits, actual.logits[:, :12], atol=2e-5, rtol=0)
        torch.testing.assert_close(expected.boxes, actual.boxes[:, :12], atol=2e-6, rtol=0)


def test_positive_denoising_has_no_negatives_and_bounded_noise():
    denoising = build_small_model("mask_dino_r50", {"DENOISING.NUM": 2001}).transformer.denoising
    boxes = torch.tensor([[0.5, 0.5, 0.2, 0.4], [0.4, 0.6, 0.1, 0.1]])
    queries = Queries(torch.zeros(1, 0, 64), reference=torch.zeros(1, 0, 4))
    queries = denoising(queries, pad_targets([torch.tensor([0, 1])], [boxes]))
    (group,) = queries.groups
    assert group.repeats == 1000 and group.assignment.valid[0, 0].tolist() == [True] * 2000 + [False]
    offsets = queries.reference[0, :2000:2] - boxes[0]
    limits = 0.4 * torch.tensor([0.1, 0.2, 0.2, 0.4])
    for extremes in (offsets.amax(0), -offsets.amin(0)):
        torch.testing.assert_close(extremes, limits, rtol=0.02, atol=0)
    is_relabelled = (queries.content[0, :2000:2] != denoising.label_embedding[0]).any(-1)
    assert is_relabelled.float().mean().item() == pytest.approx(0.2 * 4 / 5, abs=0.04)
