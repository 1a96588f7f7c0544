"""Compares outputs, losses and gradients with the official implementations, using the public checkpoint loader."""

import argparse
from pathlib import Path

import cases
import numpy as np
import pytest
import segmentation_cases
import torch
from detectron2.modeling import build_model
from numpy.testing import assert_allclose

from detr2proj import DetrCheckpointer, load_config
from detr2proj.modeling.tasks.collate import copy_to_device, pad_targets
from tests.support.models import build_official_opts, get_config_path
from tests.support.parity import compute_gradient_norms_by_official_key

REFERENCE_DIRECTORY = Path(cases.__file__).parent
CONFIG_BY_CASE = {
    "dino_r50_4scale": "dino_r50",
    "detrex_dino_r50_4scale": "dino_r50_detrex",
    "h_deformable_detr_r50": "h_detr_r50",
}


@pytest.mark.parametrize("device", ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
@pytest.mark.parametrize(
    "case",
    sorted(
        {path.stem for path in REFERENCE_DIRECTORY.glob("*.npz")} - {*segmentation_cases.CLASS_CHANNELS, "petr_head"}
    ),
)
def test_model_matches_official_implementation(case, device, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    expected = np.load(REFERENCE_DIRECTORY / f"{case}.npz")
    seed, checkpoint_path = int(expected["seed"]), tmp_path / "official.pth"
    official_state = cases.checkpoint(case, seed)
    torch.save({"model": official_state, "args": argparse.Namespace(lr=1e-4)}, checkpoint_path)
    opts = [
        *build_official_opts(case),
        "MODEL.DEVICE",
        device,
        "MODEL.PRECISION",
        "float32",
        "MODEL.DETR.DROPOUT",
        0,
        "MODEL.DETR.DENOISING.NUM",
        0,
    ]
    cfg = load_config(get_config_path(CONFIG_BY_CASE.get(case, case)), opts)
    model = build_model(cfg)
    DetrCheckpointer(model, cfg).load(checkpoint_path)
    checkpoint_path.unlink()

    images = [torch.from_numpy(image).permute(2, 0, 1) for image in cases.images(expected["sizes"].tolist(), seed)]
    encoder_outputs = []
    model.transformer.encoder.register_forward_hook(lambda _, __, features: encoder_outputs.append(features.tokens))

    def assert_outputs_match(output):
        layers = [layer.slice_queries(output.groups[0].span) for layer in output.layers]
        actual = {
            "memory": encoder_outputs.pop()[:, ::7, ::16],
            "layer_boxes": torch.stack([layer.boxes for layer in layers]),
            "layer_logits": torch.stack([layer.logits[..., :4] for layer in layers]),
            "boxes": layers[-1].boxes,
            "logits": layers[-1].logits,
        }
        for name in (name for name in actual if name in expected):
            tolerance = 2e-5 if "boxes" in name else 1e-4
            assert_allclose(actual[name].detach().cpu(), expected[name], 0, tolerance, err_msg=name)

    with torch.no_grad():
        assert_outputs_match(model.eval().run_on_images(images))
    if "losses" not in expected:
        return

    objects = cases.targets(expected["counts"].tolist(), seed)
    targets = copy_to_device(pad_targets([x["labels"] for x in objects], [x["boxes"] for x in objects]), device)
    output = model.train().run_on_images(images, targets)
    assert_outputs_match(output)
    losses = model.criterion(output, targets, targets.counts.sum())
    assert set(losses) == set(expected["loss_names"])
    assert_allclose([losses[name].item() for name in expected["loss_names"]], expected["losses"], rtol=1e-4)

    sum(losses.values()).backward()
    expected_norms = dict(zip(expected["grad_keys"].tolist(), expected["grad_norms"], strict=True))
    for keys, norm in compute_gradient_norms_by_official_key(model, official_state).items():
        (key,) = set(keys) & set(expected_norms)
        assert_allclose(norm, expected_norms.pop(key), rtol=0.01, atol=1e-4, err_msg=key)
    assert expected_norms in ({}, {"label_enc.weight": 0})  # only denoising reads the labels
