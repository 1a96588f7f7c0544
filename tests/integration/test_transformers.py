"""Compares outputs with the DETR models of the transformers library."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file
from transformers import DetrConfig, DetrForObjectDetection

from detr2proj import Predictor, UserError
from detr2proj.core.boxes import convert_to_corners
from tests.support.models import generate_images, perturb_parameters

HUB_MODEL_ID = "facebook/detr-resnet-50"


def assert_same_detections(predictor, reference_model, shapes_dataset, channels):
    pixels = np.array(Image.open(shapes_dataset / "images" / "val_0001.jpg").resize((320, 256)))
    normalised = (torch.from_numpy(pixels) - predictor.model.pixel_mean) / predictor.model.pixel_std
    with torch.no_grad():
        expected = reference_model.eval()(normalised.permute(2, 0, 1)[None])
    scores, classes = expected.logits[0].softmax(-1)[:, channels].max(-1)
    order = scores.argsort(descending=True)[:10]
    actual = predictor(pixels, threshold=0)[:10]
    torch.testing.assert_close(actual.scores, scores[order], atol=1e-4, rtol=0)
    boxes = convert_to_corners(expected.pred_boxes[0, order]).clamp(0, 1) * torch.tensor([320, 256] * 2)
    torch.testing.assert_close(actual.pred_boxes.tensor, boxes, atol=0.02, rtol=0)
    assert torch.equal(actual.pred_classes, classes[order])


OPTS = ["INPUT.MIN_SIZE_TEST", 256, "MODEL.DEVICE", "cpu"]


def test_predictor_loads_hub_model_without_config(shapes_dataset):
    predictor, reference_model = (
        Predictor(f"hf://{HUB_MODEL_ID}", opts=OPTS),
        DetrForObjectDetection.from_pretrained(HUB_MODEL_ID),
    )
    channels = [reference_model.config.label2id[name] for name in predictor.class_names]
    assert len(channels) == 80
    assert_same_detections(predictor, reference_model, shapes_dataset, channels)


@pytest.mark.parametrize("original_names", [True, False])
def test_predictor_loads_saved_directory_with_custom_classes(shapes_dataset, tmp_path, original_names):
    config = DetrConfig.from_pretrained(HUB_MODEL_ID, id2label={0: "cat", 1: "dog"}, decoder_layers=5)
    reference_model = DetrForObjectDetection.from_pretrained(HUB_MODEL_ID, config=config, ignore_mismatched_sizes=True)
    reference_model.save_pretrained(tmp_path, save_original_format=original_names)
    predictor = Predictor(tmp_path, opts=OPTS)
    assert predictor.class_names == ["cat", "dog"]
    assert_same_detections(predictor, reference_model, shapes_dataset, [0, 1])


@pytest.mark.parametrize("original_names", [True, False])
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("ConditionalDetr", {}),
        ("DeformableDetr", {}),
        ("DeformableDetr", {"with_box_refine": True}),
        ("DeformableDetr", {"with_box_refine": True, "two_stage": True, "two_stage_num_proposals": 20}),
    ],
)
def test_detr_variants_match_transformers_outputs(family, options, original_names, tmp_path):
    config = getattr(transformers, f"{family}Config")(num_labels=3, encoder_layers=1, decoder_layers=2, **options)
    reference_model = getattr(transformers, f"{family}ForObjectDetection")(config).eval()
    perturb_parameters(reference_model, 0.01).save_pretrained(tmp_path, save_original_format=original_names)
    model, (image,) = Predictor(tmp_path, opts=OPTS).model, generate_images([(96, 128)])
    with torch.no_grad():
        actual = model.run_on_images([image]).layers[-1]
        expected = reference_model(
            ((image.permute(1, 2, 0) - model.pixel_mean) / model.pixel_std).permute(2, 0, 1)[None]
        )
    torch.testing.assert_close(actual.logits, expected.logits, atol=1e-4, rtol=0)
    torch.testing.assert_close(actual.boxes, expected.pred_boxes, atol=2e-5, rtol=0)
    (tmp_path / "model.safetensors").unlink()


def test_predictor_rejects_unsupported_model_type(tmp_path):
    save_file({"model.weight": torch.ones(1)}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"model_type": "yolos"}')
    with pytest.raises(UserError, match="type 'yolos', which is not supported"):
        Predictor(tmp_path)
