"""Every config trains, and incompatible or invalid settings raise UserError."""

import re

import pytest
from detectron2.modeling import build_model

from detr2proj import UserError, load_config
from detr2proj.engine.solver import build_optimizer
from detr2proj.modeling import CROSS_ATTENTION, QUERY_INIT
from tests.support.models import (
    IMAGE_CONFIGS,
    SIZE_VARIANTS,
    build_small_model,
    generate_images,
    generate_records,
    get_config_path,
    get_trainable_parameters,
)


def run_backward_pass(model, batch):
    model.zero_grad()
    losses = model(batch)
    sum(losses.values()).backward()
    assert [
        name for name, p in get_trainable_parameters(model).items() if p.grad is None or not p.grad.isfinite().all()
    ] == []
    return losses


# With zero query content, all values of the first self-attention layer are equal, so these gradients are zero.
ZERO_CONTENT_PATTERN = r"decoder\.layers\.0\.self_attention\.(query|key|value\.weight)"
# A key bias adds a constant to the scores of each query. Softmax is shift-invariant, so its gradient is zero.
KEY_BIAS_PATTERN = r"key\w*\.bias"


@pytest.mark.parametrize("name", sorted(set(IMAGE_CONFIGS) - set(SIZE_VARIANTS)))
def test_every_config_trains_at_full_width(name):
    cfg = load_config(
        get_config_path(name), ["MODEL.DEVICE", "cpu", "MODEL.TIMM.DROP_PATH", 0, "MODEL.DETR.MASKS.NUM_POINTS", 256]
    )
    model = build_model(cfg)
    for key, tensor in model.backbone.state_dict().items():
        if key.endswith("conv3.norm.weight"):
            tensor.fill_(0.2)  # prevents exploding activations with untrained normalisation statistics
    optimizer = build_optimizer(cfg, model)
    sizes = ((64, 96), (80, 64))
    for _ in range(2):
        losses = run_backward_pass(model, generate_records(sizes=sizes))
        optimizer.step()
    zero_gradient_pattern = KEY_BIAS_PATTERN + (
        "" if cfg.MODEL.DETR.QUERIES.LEARN_CONTENT else f"|{ZERO_CONTENT_PATTERN}"
    )
    assert [
        key
        for key, p in get_trainable_parameters(model).items()
        if not p.grad.any() and not re.search(zero_gradient_pattern, key)
    ] == []
    assert run_backward_pass(model, generate_records(counts=(0, 0), sizes=sizes)).keys() == losses.keys()


@pytest.mark.parametrize("base_config", ["detr_r50", "deformable_detr_r50_refine", "ease_dino_r50", "h_detr_r50"])
@pytest.mark.parametrize("attention", sorted(dict(CROSS_ATTENTION)))
@pytest.mark.parametrize("queries", sorted(dict(QUERY_INIT).keys() - {"unified", "anchor3d"}))
def test_query_and_attention_combination_trains_or_reports_conflict(queries, attention, base_config):
    settings = {"QUERIES.NAME": queries, "DECODER.CROSS_ATTENTION": attention}
    conflicts = []
    if queries == "learned" and attention != "dense":
        conflicts.append(f"CROSS_ATTENTION '{attention}' needs reference.*QUERIES.NAME 'learned'")
    if queries == "learned" and "dino" in base_config:
        conflicts.append("POSITION 'box' needs reference.*QUERIES.NAME 'learned'")
    if queries == "replicated" and "dino" not in base_config:
        conflicts.append("POSITION 'fixed' needs a query embedding.*QUERIES.NAME 'replicated'")
    if attention == "rcda" and base_config != "detr_r50":
        conflicts.append("CROSS_ATTENTION 'rcda' needs a single.*NUM_LEVELS 4")
    if not conflicts:
        assert sum(run_backward_pass(build_small_model(base_config, settings), generate_records()).values()) > 0
    for conflict in conflicts:
        with pytest.raises(UserError, match=conflict):
            build_small_model(base_config, settings)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        (
            "QUERIES.NAME",
            "anker",
            "from: anchor, anchor3d, learned, learned_point, proposal, replicated, unified",
        ),
        ("DECODER.PLUGIN", "EASE", "Choose from: ease, none"),
        ("DECODER.REFINE", "twice", "one of none, detached, look_forward_twice"),
        ("DECODER.POSITION", "fixed", "DENOISING.NUM 100 needs"),
        ("NUM_LEVELS", 2, "length of MODEL.DETR.IN_FEATURES"),
        ("IN_FEATURES", ["p3"], "res5"),
        ("HIDDEN_DIM", 100, "multiple of 32"),
        ("QUERIES.NUM", 0, "at least 1"),
    ],
)
def test_invalid_setting_error_names_key(key, value, message):
    with pytest.raises(UserError, match=message) as error:
        build_small_model("dino_r50", {key: value})
    assert f"MODEL.DETR.{key}" in str(error.value)


def test_registry_rejects_duplicate_name():
    with pytest.raises(AssertionError, match="already registered"):
        CROSS_ATTENTION.named("dense")(lambda cfg, layer: None)


@pytest.mark.parametrize("name", ["ease_dino_r50", "h_detr_r50", "anchor_detr_r50", "detr_r50"])
@pytest.mark.parametrize("size", [(1, 1), (2, 300), (20, 20)])
def test_model_supports_fewer_tokens_than_queries(name, size):
    model = build_small_model(name)
    run_backward_pass(model, generate_records(counts=(20,), sizes=[size]))
    instances = model.eval()([{"image": generate_images([size])[0]}])[0]["instances"]
    assert len(instances) and instances.pred_boxes.tensor.isfinite().all()


def test_grid_anchors_are_frozen_cell_centres():
    model = build_small_model("anchor_detr_r50", {"QUERIES.GRID": True, "QUERIES.NUM": 4})
    query_init = model.transformer.query_init
    assert query_init.anchors.tolist() == [[0.25, 0.25], [0.25, 0.75], [0.75, 0.25], [0.75, 0.75]]
    assert (
        not query_init.anchors.requires_grad and model.run_on_images(generate_images()).layers[-1].boxes.shape[1] == 12
    )
    run_backward_pass(model, generate_records())


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("dino_r50", {"QUERIES.NAME": "unified"}, "QUERIES.NAME 'unified' needs .*HEADS.NAME 'mlp'"),
        ("dino_r50", {"TASK": "instance"}, "TASK 'instance' needs a mask head"),
        ("mask_dino_r50", {"TASK": "box"}, "MASK_HEAD 'dot_product' needs mask targets"),
        ("mask_dino_r50", {"LOSS.TERMS": ["ce", "bbox"]}, "MASK_HEAD 'dot_product' needs a mask loss"),
        ("mask_dino_r50", {"LOSS.TERMS": ["ce", "region_mask"]}, "LOSS.TERMS .* needs .*MASKS.BOX_PRIOR False"),
        ("detr_r50_panoptic", {"LOSS.TERMS": ["ce", "point_mask"]}, "LOSS.TERMS .* needs .*MASK_HEAD 'attention_fpn'"),
        ("ease_mask_dino_tiny", {"PADDING_MASK": True}, "MASK_HEAD 'dot_product' needs .*PADDING_MASK True"),
    ],
)
def test_incompatible_mask_parts_report_both_keys(name, settings, message):
    with pytest.raises(UserError, match=message):
        build_small_model(name, settings)
