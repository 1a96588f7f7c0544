"""Learning rate schedules and optimiser parameter groups."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from detectron2.modeling import build_model

from detr2proj import load_config
from detr2proj.config_loader import assign_settings
from detr2proj.engine.data_scaling import convert_epochs_to_steps
from detr2proj.engine.solver import build_lr_scheduler, build_optimizer, get_max_gradient_norm
from tests.support.models import build_small_config, build_small_model, get_config_path, get_trainable_parameters


def test_stable_dino_exempts_norms_from_weight_decay():
    model = build_small_model("stable_dino_r50")
    groups = build_optimizer(build_small_config("stable_dino_r50"), model).param_groups
    exempt_parameters = {parameter for group in groups if group["weight_decay"] == 0 for parameter in group["params"]}
    assert exempt_parameters == {
        p for name, p in get_trainable_parameters(model).items() if "norm." in name or "fusion.1." in name
    }


COCO_IMAGE_COUNT = 118287


def compute_learning_rates(cfg, steps):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=cfg.SOLVER.BASE_LR)
    scheduler = build_lr_scheduler(cfg, optimizer)
    learning_rates = []
    for scheduler.last_epoch in steps:
        learning_rates += scheduler.get_lr()
    return learning_rates


@pytest.mark.parametrize(
    ("name", "learning_rate", "batch_size", "epochs", "lr_drop_epoch", "detection_limit"),
    [
        ("ease_dino_r50", 1e-4, 16, 12, 11, 300),
        ("dino_r50", 1e-4, 16, 12, 11, 300),
        ("detr_r50", 1e-4, 64, 500, 400, 100),
        ("detr_r50_dc5", 1e-4, 64, 500, 400, 100),
        ("conditional_detr_r50", 1e-4, 16, 50, 40, 100),
        ("conditional_detr_r50_dc5", 1e-4, 8, 50, 40, 100),
        ("anchor_detr_r50_dc5", 1e-4, 8, 50, 40, 100),
        ("deformable_detr_r50_two_stage", 2e-4, 32, 50, 40, 100),
        ("deformable_pp_r50", 2e-4, 16, 12, 11, 100),
        ("h_detr_r50", 2e-4, 16, 12, 11, 100),
    ],
)
def test_config_matches_published_schedule(name, learning_rate, batch_size, epochs, lr_drop_epoch, detection_limit):
    cfg = load_config(get_config_path(name))
    steps_per_epoch = round(COCO_IMAGE_COUNT / batch_size)
    assert (batch_size, epochs * steps_per_epoch) == (cfg.SOLVER.IMS_PER_BATCH, cfg.SOLVER.MAX_ITER)
    steps = [0, 1, lr_drop_epoch * steps_per_epoch - 1, lr_drop_epoch * steps_per_epoch, epochs * steps_per_epoch - 1]
    assert compute_learning_rates(cfg, steps) == pytest.approx([learning_rate] * 3 + [learning_rate / 10] * 2)
    assert get_max_gradient_norm(cfg) == 0.1 and detection_limit == cfg.TEST.DETECTIONS_PER_IMAGE
    assert cfg.SOLVER.REFERENCE_WORLD_SIZE == 0 and not cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS


@pytest.mark.parametrize(
    ("steps", "max_iter", "warmup_iters", "expected"),
    [
        ("()", 3, 0, [1, 1, 1]),
        ("(10,)", 1, 0, [1]),
        ("(3, 99)", 5, 0, [1, 1, 1, 0.1, 0.1]),
        ("(1, 3)", 4, 0, [1, 0.1, 0.1, 0.01]),
        ("(0.8,)", 1, 100, [1]),
        ("(0.8,)", 2, 100, [0.5, 1]),
        ("(0.8,)", 10, 100, [0.5, 0.6, 0.7, 0.8, 0.9, 1, 1, 1, 0.1, 0.1]),
    ],
)
def test_scheduler_applies_warmup_and_milestones(steps, max_iter, warmup_iters, expected):
    opts = ["SOLVER.MAX_ITER", max_iter, "SOLVER.STEPS", steps, "SOLVER.WARMUP_ITERS", warmup_iters]
    cfg = load_config("ease_dino_tiny", [*opts, "SOLVER.BASE_LR", 1, "SOLVER.WARMUP_FACTOR", 0.5])
    assert compute_learning_rates(cfg, range(max_iter)) == pytest.approx(expected)


def test_fractional_milestone_scales_with_max_iter():
    cfg = load_config(get_config_path("dino_r50"), ["SOLVER.MAX_ITER", 50, "SOLVER.STEPS", "(0.8,)"])
    assert compute_learning_rates(cfg, [39, 40]) == pytest.approx([1e-4, 1e-5])


@pytest.mark.parametrize(
    ("name", "learning_rate", "reduced_lr_modules"),
    [("ease_dino_r50", 1e-4, ()), ("deformable_detr_r50", 2e-4, ("offsets", "point"))],
)
def test_optimizer_assigns_learning_rates_to_parameter_groups(name, learning_rate, reduced_lr_modules):
    cfg = build_small_config(name)
    model = build_model(cfg)
    optimizer = build_optimizer(cfg, model)
    group_by_parameter = {parameter: group for group in optimizer.param_groups for parameter in group["params"]}
    assert isinstance(optimizer, torch.optim.AdamW) and len(group_by_parameter) == len(get_trainable_parameters(model))
    for key, parameter in model.named_parameters():
        if key.startswith(("backbone.stem", "backbone.res2")):
            assert not parameter.requires_grad
            continue
        group, has_reduced_lr = group_by_parameter[parameter], {"backbone", *reduced_lr_modules} & set(key.split("."))
        assert group["lr"] == pytest.approx(learning_rate / 10 if has_reduced_lr else learning_rate), key
        assert (group["weight_decay"], group["betas"]) == (1e-4, (0.9, 0.999))
    assert not any("norm" in key for key, _ in model.backbone.named_parameters())


def test_plugin_multiplier_scales_plugin_learning_rate():
    cfg = build_small_config("ease_dino_r50")
    cfg.SOLVER.PLUGIN_MULTIPLIER = 30.0
    model = build_model(cfg)
    highest_lr_group = max(build_optimizer(cfg, model).param_groups, key=lambda group: group["lr"])
    assert highest_lr_group["lr"] == pytest.approx(3e-3)
    assert set(highest_lr_group["params"]) == set(model.transformer.decoder.plugin.parameters())


def test_explicit_steps_override_epoch_schedule(tmp_path):
    (tmp_path / "epochs.yaml").write_text(
        f"_BASE_: {get_config_path('dino_r50')}\nSOLVER: {{EPOCHS: 24, DROP_EPOCHS: [20]}}"
    )
    for opts, expected in [([], (150, (125,))), (["SOLVER.MAX_ITER", 7, "SOLVER.STEPS", "()"], (7, ()))]:
        cfg = load_config(tmp_path / "epochs.yaml", opts)
        assign_settings(cfg, convert_epochs_to_steps(cfg, [SimpleNamespace(has_objects=np.ones(100, bool))]))
        assert expected == (cfg.SOLVER.MAX_ITER, cfg.SOLVER.STEPS)
