"""Compares RT-DETRv2, D-FINE and RF-DETR with transformers, through `save_pretrained` files with perturbed weights."""

import pytest
import timm
import torch
import transformers
from detectron2.modeling import build_model
from torch import nn

from detr2proj import DetrCheckpointer, Predictor, load_config
from detr2proj.checkpoint import read_weights
from detr2proj.core.structures import Batch
from detr2proj.modeling.classes import COCO_CLASSES
from tests.support.models import generate_images, generate_targets, unpad_targets
from tests.support.transformers_models import build_reference_model

SIDE = 128


def load_both_models(name, directory, opts=(), **options):
    reference_model = build_reference_model(name, **options)
    reference_model.save_pretrained(directory)
    return Predictor(directory, opts=["MODEL.DEVICE", "cpu", *opts]).model, reference_model


def normalise_images(model, images):
    return ((torch.stack(images).permute(0, 2, 3, 1) - model.pixel_mean) / model.pixel_std).permute(0, 3, 1, 2)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("rtdetr", {}),
        ("rtdetr_v2", {}),
        ("rtdetr_v2_bottleneck", {}),
        ("dfine", {}),
        ("dfine", {"reg_scale": 8.0, "up": 0.6, "encoder_hidden_dim": 96, "decoder_in_channels": [96] * 3}),
        ("dfine_two_levels", {}),
        ("rf_detr", {}),
        ("rf_detr_base", {}),
    ],
)
@torch.no_grad()
def test_outputs_match_transformers(name, options, tmp_path):
    model, reference_model = load_both_models(name, tmp_path, **options)
    images = generate_images([(112, 112) if name == "rf_detr_base" else (SIDE, SIDE)] * 2)
    # In float32, transformers' own rounding error on these random weights is up to 1e-4.
    expected = reference_model.double()(normalise_images(model, images).double())
    actual = model.run_on_images(images).layers[-1].map_tensors(torch.Tensor.double)
    assert expected.logits.std(1).mean() > 0.01  # the queries differ
    torch.testing.assert_close(actual.logits, expected.logits, atol=1e-4, rtol=0)
    torch.testing.assert_close(actual.boxes, expected.pred_boxes, atol=1e-4, rtol=0)


def compute_both_losses(name, directory, opts=()):
    model, reference_model = load_both_models(name, directory, opts)
    images, targets = generate_images([(SIDE, SIDE)] * 2), generate_targets([3, 2])
    labels = [{"class_labels": classes, "boxes": boxes} for classes, boxes in unpad_targets(targets)]
    expected = reference_model.train()(normalise_images(model, images), labels=labels).loss
    return model, reference_model, sum(model.train()(Batch(torch.stack(images), targets=targets)).values()), expected


def test_rtdetr_loss_matches_transformers(tmp_path):
    opts = ["MODEL.DETR.DENOISING.NUM", 0, "MODEL.DETR.HYBRID.NORM", "BN"]
    *_, actual, expected = compute_both_losses("rtdetr_v2", tmp_path, opts)
    torch.testing.assert_close(actual, expected, atol=0, rtol=1e-5)


def test_rf_detr_loss_and_gradients_match_transformers(tmp_path):
    model, reference_model, actual, expected = compute_both_losses("rf_detr", tmp_path)
    torch.testing.assert_close(actual, expected, atol=0, rtol=1e-5)
    (actual + expected).backward()
    for parameter in reference_model.parameters():  # saving the gradients as weights converts their names
        parameter.data = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    reference_model.save_pretrained(tmp_path)
    gradients = read_weights(str(tmp_path)).state
    for name, parameter in model.named_parameters():
        assert (parameter.grad - gradients[name]).norm() <= 1e-3 * gradients[name].norm() + 1e-5, name


def test_preprocessor_size_and_coco_spellings_are_read(tmp_path):
    names = [{"tv": "tvmonitor", "couch": "sofa"}.get(name, name) for name in COCO_CLASSES.values()]
    build_reference_model("rtdetr_v2", id2label=dict(enumerate(names))).save_pretrained(tmp_path)
    transformers.RTDetrImageProcessor(size={"height": 96, "width": 96}).save_pretrained(tmp_path)
    predictor = Predictor(tmp_path, opts=["MODEL.DEVICE", "cpu"])
    assert predictor.class_names == list(COCO_CLASSES.values())
    pixels = generate_images([(50, 80)])[0].permute(1, 2, 0).numpy()
    assert predictor.mapper.transform(pixels)[0].shape == (3, 96, 96)
    assert predictor(pixels, threshold=0).image_size == (50, 80)


@torch.no_grad()
def test_pretrained_dinov2_matches_transformers():
    opts = ["MODEL.DETR.IN_FEATURES", ["block2"], "MODEL.DEVICE", "cpu", "MODEL.DETR.QUERIES.NUM_REPLICAS", 1]
    cfg = load_config("rf_detr_s", [*opts, "MODEL.VIT.PATCH_SIZE", 14, "MODEL.VIT.GRID_SIZE", 37])
    cfg.MODEL.VIT.NUM_WINDOWS = 1
    DetrCheckpointer(model := build_model(cfg), cfg).load_initial_weights("hf://facebook/dinov2-small")
    reference_model = transformers.Dinov2Model.from_pretrained("facebook/dinov2-small", num_hidden_layers=2)
    pixels = torch.randn(1, 3, 518, 518, dtype=torch.float64)
    expected = reference_model.double()(pixels).last_hidden_state[:, 1:]
    torch.testing.assert_close(model.backbone.double()(pixels)["block2"].flatten(2).mT, expected)


@pytest.mark.parametrize(("name", "depth"), [("resnet18d", 18), ("resnet50d", 50)])
@torch.no_grad()
def test_resnet_vd_matches_timm(name, depth, checkpoint_path):
    classifier = timm.create_model(name, zero_init_last=False).eval()
    for module in classifier.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.running_var.uniform_(0.5, 2)
    torch.save(classifier.state_dict(), checkpoint_path)
    cfg = load_config("rtdetr_v2_s", ["MODEL.RESNETS.DEPTH", depth, "MODEL.DEVICE", "cpu"])
    DetrCheckpointer(model := build_model(cfg).eval(), cfg).load_initial_weights(str(checkpoint_path))
    pixels = torch.randn(1, 3, 70, 90)
    torch.testing.assert_close(
        model.backbone(pixels)["res5"], classifier.forward_features(pixels), atol=1e-4, rtol=1e-4
    )
