"""Compares PETR's head with the outputs, assignment, losses and gradients of the official code."""

from pathlib import Path

import numpy as np
import petr_cases as cases
import pytest
import torch
import torchvision
from detectron2.modeling import build_model

from detr2proj import Predictor, UserError, load_config
from detr2proj.checkpoint import read_weights
from detr2proj.core.boxes3d import decode_boxes, encode_boxes
from detr2proj.core.structures import Batch, Predictions
from detr2proj.modeling.classes import NUSCENES_CLASSES
from detr2proj.modeling.tasks.collate import pad_targets
from tests.support.parity import compute_gradient_norms_by_official_key

EXPECTED = dict(np.load(Path(cases.__file__).with_name("petr_head.npz")))
SEED, COUNTS = int(EXPECTED["seed"]), EXPECTED["counts"].tolist()


def assert_matches_array(actual, name, atol=0.0, rtol=0.0):
    np.testing.assert_allclose(actual.detach().numpy(), EXPECTED[name], atol=atol, rtol=rtol, err_msg=name)


def test_petr_head_matches_official_code(checkpoint_path):
    official_state = cases.build_checkpoint(SEED)
    torch.save({"meta": {"epoch": 24}, "state_dict": official_state}, checkpoint_path)
    weights = read_weights(str(checkpoint_path))
    assert weights.class_names == NUSCENES_CLASSES
    # res2 alone has the 256 channels of the official neck's output.
    opts = ["MODEL.DETR.IN_FEATURES", ["res2"], "MODEL.DETR.QUERIES.NUM", cases.QUERY_COUNT, "MODEL.DEVICE", "cpu"]
    model = build_model(load_config("petr_r50", [*opts, "TEST.DETECTIONS_PER_IMAGE", cases.DETECTION_COUNT])).eval()
    del model.backbone
    model.load_state_dict(weights.state)

    features = cases.build_features(len(COUNTS), SEED).requires_grad_()
    image_to_lidar = cases.build_camera_matrices(len(COUNTS), SEED).inverse().float()
    batch = Batch(torch.empty(0, 3, *cases.IMAGE_SIZE), image_to_lidar=image_to_lidar)
    neck = model.transformer.neck
    tokens = neck([features.flatten(0, 1)], batch)
    points = neck.compute_frustum_points(image_to_lidar, cases.IMAGE_SIZE, features.shape[3:])
    assert_matches_array(tokens.tokens[:, ::7, ::8], "memory", 1e-5)
    assert_matches_array(points.clamp(0, 1)[:, ::7, ::9], "frustum_points", 5e-5)
    assert_matches_array(tokens.position[:, ::7, ::8], "position_embedding", 5e-4)
    assert_matches_array(
        model.transformer.query_init(tokens, cases.QUERY_COUNT)[0].embedding[0, :, ::8], "query_position", 5e-5
    )

    output = model.transformer([features.flatten(0, 1)], batch)
    layers, detections = Predictions.stack_layers(output.layers), model.select_detections(output)
    assert_matches_array(layers.logits, "layer_logits", 1e-4)
    assert_matches_array(layers.boxes, "layer_codes", 1e-3)
    assert_matches_array(detections.scores, "detection_scores", 1e-5)
    assert_matches_array(detections.classes, "detection_labels")
    errors = decode_boxes(detections.boxes).detach().numpy() - EXPECTED["detection_boxes"]
    errors[..., 6] = (errors[..., 6] + np.pi) % (2 * np.pi) - np.pi
    assert abs(errors).max() < 1e-3

    objects = cases.build_targets(COUNTS, SEED)
    targets = pad_targets([row["labels"] for row in objects], [encode_boxes(row["boxes"]) for row in objects])
    assignment = model.criterion.matcher(layers.map_tensors(torch.Tensor.detach), targets, 1)
    assert_matches_array(assignment.query[:, targets.valid], "matched_queries")
    losses = model.criterion(output, targets, targets.counts.sum())
    names = [name.rpartition(".") for name in EXPECTED["loss_names"].tolist()]
    names = [term.replace("cls", "ce") + layer.replace("d", "_") for layer, _, term in names]
    assert sorted(names) == sorted(losses)
    assert_matches_array(torch.stack([losses[name] for name in names]), "losses", rtol=1e-4)

    sum(losses.values()).backward()
    norms = {
        key: norm
        for keys, norm in compute_gradient_norms_by_official_key(model, official_state).items()
        for key in keys
    }
    keys = [key if key in norms else f"pts_bbox_head.{key}" for key in EXPECTED["grad_keys"].tolist()]
    assert_matches_array(torch.tensor([norms[key] for key in keys]), "grad_norms", 1e-3, 0.01)
    assert_matches_array(features.grad.flatten(2).norm(dim=2), "feature_grad_norms", rtol=0.01)


def test_petr_backbone_and_neck_names_are_imported(checkpoint_path):
    state = {
        f"img_backbone.{key}": tensor
        for key, tensor in torchvision.models.resnet50().state_dict().items()
        if not key.startswith("fc.")
    }
    shapes = {
        f"img_backbone.layer{layer}.{block}.conv2.conv_offset": (27, width, 3, 3)
        for layer, count, width in ((3, 6, 256), (4, 3, 512))
        for block in range(count)
    }
    shapes |= {"img_neck.lateral_convs.0.conv": (256, 1024, 1, 1), "img_neck.lateral_convs.1.conv": (256, 2048, 1, 1)}
    for name, shape in (shapes | {"img_neck.fpn_convs.0.conv": (256, 256, 3, 3)}).items():
        state |= {f"{name}.weight": torch.zeros(shape), f"{name}.bias": torch.zeros(shape[0])}
    torch.save({"state_dict": state | cases.build_checkpoint(SEED)}, checkpoint_path)
    predictor = Predictor(
        checkpoint_path, "petr_r50", ["MODEL.DETR.QUERIES.NUM", cases.QUERY_COUNT, "MODEL.DEVICE", "cpu"]
    )

    # With zero offsets and mask logits, a modulated deformable convolution is half of the plain one.
    block, x = predictor.model.backbone.res4[1], torch.randn(1, 1024, 5, 7)
    plain = torch.conv2d(block.conv1(x).relu(), block.conv2.weight, padding=1) / 2
    torch.testing.assert_close(block(x), (block.conv3(block.conv2.norm(plain).relu()) + x).relu())


def test_petr_checkpoint_of_mmdetection3d_1_is_rejected(checkpoint_path):
    torch.save({"state_dict": cases.build_checkpoint(SEED), "message_hub": {}}, checkpoint_path)
    with pytest.raises(UserError, match="mmdetection3d 1.x"):
        read_weights(str(checkpoint_path))
