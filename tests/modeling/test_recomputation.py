import pytest
import torch
from detectron2.modeling import build_model

from tests.support.models import build_small_config, generate_records, get_trainable_parameters


@pytest.mark.parametrize("backbone", ["build_detr_resnet_backbone", "build_timm_backbone"])
def test_recomputation_preserves_gradients(backbone):
    def compute_gradients(recompute):
        cfg = build_small_config("ease_dino_r50", {"DROPOUT": 0.1})
        cfg.MODEL.RECOMPUTE_ACTIVATIONS, cfg.MODEL.BACKBONE.NAME, cfg.MODEL.TIMM.NAME = recompute, backbone, "resnet18"
        torch.manual_seed(0)
        model = build_model(cfg)
        return torch.autograd.grad(
            sum(model(generate_records()).values()), list(get_trainable_parameters(model).values())
        )

    torch.testing.assert_close(compute_gradients(True), compute_gradients(False), atol=0, rtol=0)


@pytest.mark.parametrize("name", ["efficientnet_b0", "convnext_atto", "resnet18"])
def test_recomputation_reduces_saved_activations_of_timm_backbones(name):
    def count_saved_values(recompute):
        cfg, counts = build_small_config("dino_r50"), []
        cfg.MODEL.RECOMPUTE_ACTIVATIONS, cfg.MODEL.BACKBONE.NAME, cfg.MODEL.TIMM.NAME = (
            recompute,
            "build_timm_backbone",
            name,
        )
        backbone = build_model(cfg).backbone
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: counts.append(x.numel() * (not x.is_leaf)) or x, lambda x: x
        ):
            feature_maps = backbone(torch.zeros(1, 3, 64, 64))
        feature_maps["res5"].sum().backward()
        return sum(counts)

    assert count_saved_values(True) < 0.7 * count_saved_values(False)
