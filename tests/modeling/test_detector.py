import logging
import subprocess
import sys

import pytest
import torch
from detectron2.modeling import build_model

from detr2proj import UserError, load_config
from detr2proj.modeling import validation
from detr2proj.ops import linear
from tests.support.models import (
    REALTIME_CONFIGS,
    REPRESENTATIVE_CONFIGS,
    build_small_config,
    build_small_model,
    generate_images,
    generate_records,
    get_trainable_parameters,
    perturb_parameters,
)

NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
REDUCED_PRECISION_CASES = [
    ("cpu", "bfloat16"),
    *(pytest.param("cuda", name, marks=NEEDS_GPU) for name in ("bfloat16", "float16")),
]


def test_inference_reflects_weight_updates():
    cfg = build_small_config("ease_dino_r50")
    model = build_model(cfg).eval()
    cfg.MODEL.BACKBONE.NAME, cfg.MODEL.RESNETS.OUT_FEATURES = "build_resnet_backbone", cfg.MODEL.DETR.IN_FEATURES
    reference_model, images = build_model(cfg).eval(), generate_images([(200, 264)])
    optimizer = torch.optim.AdamW(get_trainable_parameters(model).values(), lr=0.01, fused=True)

    def run_training_step():
        sum(model.train()(generate_records()).values()).backward()
        optimizer.step()
        model.eval()

    weight_updates = [
        lambda: None,
        lambda: model.load_state_dict(perturb_parameters(build_small_model("ease_dino_r50"), 0.01).state_dict()),
        run_training_step,
        lambda: model.backbone.res4[1].conv2.weight.data[5:].zero_(),
        lambda: model.backbone.stem.conv1.norm.bias.data.add_(1),
    ]
    for update_weights in weight_updates:
        update_weights()
        reference_model.load_state_dict(model.state_dict())  # also checks that fast paths add no state-dict keys
        with torch.no_grad():
            actual_logits = model.run_on_images(images).layers[-1].logits
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(linear, "_ONEDNN", False)
            torch.testing.assert_close(
                actual_logits, reference_model.run_on_images(images).layers[-1].logits, atol=1e-4, rtol=0
            )


@pytest.mark.filterwarnings("error:Triton cannot run")
@pytest.mark.parametrize("device, precision", REDUCED_PRECISION_CASES)
@pytest.mark.parametrize("name", [*REPRESENTATIVE_CONFIGS, *REALTIME_CONFIGS])
def test_reduced_precision_keeps_boxes_and_losses_in_float32(name, device, precision):
    cfg = build_small_config(name, {"DROPOUT": 0})
    cfg.MODEL.DEVICE, cfg.MODEL.PRECISION = device, precision
    float32_model, reduced_model, batch = (
        build_small_model(name, {"DROPOUT": 0}).to(device),
        build_model(cfg),
        generate_records(),
    )
    reduced_model.load_state_dict(float32_model.state_dict())
    total_losses = []
    for model in (float32_model, reduced_model):
        torch.manual_seed(0)
        total_losses.append(sum(model(batch).values()))
    assert total_losses[1].dtype == torch.float32 and total_losses[0] != total_losses[1]
    assert total_losses[1].item() == pytest.approx(total_losses[0].item(), rel=0.05)
    total_losses[1].backward()
    assert all(parameter.grad.isfinite().all() for parameter in get_trainable_parameters(reduced_model).values())
    with torch.no_grad():
        boxes = reduced_model.eval().run_on_images(generate_images()).layers[-1].boxes
    assert boxes.dtype == torch.float32 and not torch.equal(boxes, boxes.to(reduced_model.precision).float())


def test_build_rejects_float16_on_cpu():
    cfg = build_small_config("dino_r50")
    cfg.MODEL.PRECISION = "float16"
    with pytest.raises(UserError, match="MODEL.PRECISION must be one of auto, float32, bfloat16"):
        build_model(cfg)


def test_import_preserves_global_state():
    code = """if True:
        import os, torch, detectron2.modeling
        state = lambda: (dict(os.environ), torch.get_num_threads(), torch.get_float32_matmul_precision(),
                         torch.is_grad_enabled(), torch.backends.cudnn.benchmark, torch.get_rng_state().tolist())
        before = state()
        from detr2proj import Predictor, add_detr_config
        assert state() == before
    """
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_backbone_preserves_feature_maps_captured_by_hooks():
    backbone, captured_outputs = build_small_model("dino_r50").backbone, []
    for module in (backbone.stem, backbone.res3[0]):
        module.register_forward_hook(lambda _, __, output: captured_outputs.append((output, output.clone())))
    with torch.no_grad():
        backbone(torch.randn(1, 3, 64, 64))
    assert len(captured_outputs) == 2 and all(torch.equal(*pair) for pair in captured_outputs)


@pytest.mark.parametrize("supported", [True, False])
def test_resolve_dtype_warns_if_cpu_lacks_bfloat16(supported, monkeypatch, caplog):
    monkeypatch.setattr(validation, "CPU_HAS_BFLOAT16", supported)
    monkeypatch.setattr(logging.getLogger(validation.__name__), "handlers", [caplog.handler])
    cfg = load_config("dino_tiny", ["MODEL.DEVICE", "cpu", "MODEL.PRECISION", "bfloat16"])
    assert validation.resolve_dtype(cfg, training=False) == torch.bfloat16
    assert ("lacks bfloat16" in caplog.text) != supported
