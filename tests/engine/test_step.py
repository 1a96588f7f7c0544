"""A step's shapes and Python control flow do not depend on tensor values, so it can be compiled and captured."""

import json
import logging
import random

import pytest
import torch
from detectron2.modeling import build_model
from detectron2.utils.events import EventStorage, get_event_storage
from torch._dynamo.utils import counters

from detr2proj import UserError, load_config
from detr2proj.cli import train
from detr2proj.core.regions import use_compiler
from detr2proj.engine.cuda_graphs import forbid_host_state
from detr2proj.engine.solver import build_optimizer
from detr2proj.engine.step import TrainingStep
from detr2proj.modeling.acceleration import compilation
from detr2proj.modeling.tasks.collate import ShapeBuckets
from tests.support.models import (
    IMAGE_CONFIGS,
    MASK_CONFIGS,
    REALTIME_CONFIGS,
    REPRESENTATIVE_CONFIGS,
    SIZE_VARIANTS,
    build_small_config,
    build_small_model,
    generate_images,
    generate_records,
    get_trainable_parameters,
    perturb_parameters,
)
from tests.support.runs import build_train_arguments, read_final_weights

# The excluded configs differ only in their backbones, which ResNet-18 cannot replace.
RESNET_CONFIGS = [name for name in IMAGE_CONFIGS if not name.endswith(("swin_l", "dc5")) and name not in SIZE_VARIANTS]


def compute_gradients(model, batch, compiler=None):
    torch.manual_seed(0)
    with use_compiler(compiler):
        losses = torch.stack(list(model(batch).values()))
    gradients = torch.autograd.grad(losses.sum(), list(get_trainable_parameters(model).values()))
    return losses.detach(), torch.cat([gradient.flatten() for gradient in gradients])


def assert_same_gradients(actual, expected):
    torch.testing.assert_close(actual[0], expected[0], rtol=1e-5, atol=1e-6)
    assert (actual[1] - expected[1]).norm() <= 1e-4 * expected[1].norm()


def build_compiler(backend):
    compiler = compilation.RegionCompiler()
    compiler.backend = backend
    return compiler


@pytest.mark.parametrize("name", RESNET_CONFIGS)
@pytest.mark.parametrize("counts", [(0, 0), (3, 20)], ids=["no_objects", "more_objects_than_queries"])
def test_losses_and_gradients_ignore_padding_slots(name, counts):
    model, records = (
        build_small_model(name, {"ONE_TO_MANY.NUM": 9} if "h_detr" in name else None),
        generate_records(counts),
    )
    unpadded, padded = model.task.collate_records(records), model.task.collate_records(records, ShapeBuckets(1, 40))
    padding_mask = ~padded.targets.valid
    padded.targets.labels[padding_mask], padded.targets.boxes[padding_mask] = 3, torch.rand(int(padding_mask.sum()), 4)
    expected = compute_gradients(model, unpadded)
    assert expected[1].isfinite().all() and expected[1].any()
    assert_same_gradients(compute_gradients(model, padded), expected)


def test_slot_count_doubles_from_minimum():
    assert [ShapeBuckets(64, 50).round_slot_count(n) for n in (0, 50, 51, 100, 101, 401)] == [
        50,
        50,
        100,
        100,
        200,
        800,
    ]


@pytest.mark.parametrize(
    "name", [*REPRESENTATIVE_CONFIGS, "deformable_detr_r50_two_stage", *MASK_CONFIGS, *REALTIME_CONFIGS]
)
def test_step_has_no_host_read_or_data_dependent_shape(name):
    """Meta tensors have no values, so either would raise. Only the optimiser and the deferred read are replaced."""
    cfg = build_small_config(name)
    cfg.SEED, cfg.SOLVER.IMS_PER_BATCH, cfg.INPUT.SIZE_MULTIPLE = 0, 4, 64
    model, submitted = build_model(cfg).to("meta"), []
    step = TrainingStep(cfg, model, torch.optim.Optimizer(model.parameters(), {}))
    step.optimizer.step = lambda: None
    step.monitor.submit_result = lambda *_, **tensors: submitted.append(tensors)
    step.set_data_loader([[model.task.collate_records(generate_records(), ShapeBuckets.from_config(cfg))] * 2])
    step.run_step()
    assert step.optimizer.found_inf.is_meta and all(tensor.is_meta for tensor in submitted[0].values())
    assert model.eval().select_detections(model.run_on_images(generate_images())).scores.is_meta


def test_loss_logging_is_deferred_by_one_step():
    cfg = build_small_config("dino_r50")
    cfg.SEED, cfg.SOLVER.IMS_PER_BATCH = 0, 2
    model = build_model(cfg)
    step = TrainingStep(cfg, model, build_optimizer(cfg, model))
    step.set_data_loader([[model.task.collate_records(generate_records(sizes=[(64, 64), (64, 32)]))]] * 2)
    with EventStorage() as storage:
        step.run_step()
        assert not storage.histories()
        step.run_step()
        step.monitor.flush()
        assert [value for value, _ in storage.history("padding_ratio").values()] == pytest.approx([4 / 3] * 2)


VARYING_BATCHES = [
    ((2, 3), ((192, 250), (150, 200))),
    ((20, 1), ((310, 140), (200, 190))),
    ((0, 0), ((256, 256), (256, 256))),
    ((50, 4), ((180, 380), (140, 330))),
]


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("ease_dino_tiny", "inductor"),
        ("stable_dino_r50", "eager"),
        *((name, "eager") for name in REPRESENTATIVE_CONFIGS[:4]),
        ("deformable_detr_r50_two_stage", "eager"),
        *((name, "eager") for name in (*MASK_CONFIGS, *REALTIME_CONFIGS)),
    ],
)
def test_compiled_step_equals_eager_and_never_recompiles(name, backend):
    if backend == "inductor" and not compilation.has_cpp_compiler():
        pytest.skip("needs a C++ compiler")
    settings = {"DROPOUT": 0, "DECODER.NUM_LAYERS": 2} | ({"ONE_TO_MANY.NUM": 9} if "h_detr" in name else {})
    if name in REALTIME_CONFIGS:
        settings |= {
            "DECODER.PLUGIN": "ease",
            "ENCODER.NUM_LAYERS": 0,
            "QUERIES.NUM_REPLICAS": 1 + (name == "rf_detr_s"),
        }
    if name == "ease_mask_dino_tiny":
        settings["DENOISING.NUM"] = 64  # more target slots than this would add denoising queries
    model, compiler, graph_counts = build_small_model(name, settings), build_compiler(backend), []
    perturb_parameters(model.transformer, 0.02)
    for counts, sizes in VARYING_BATCHES:
        batch = model.task.collate_records(generate_records(counts, sizes), ShapeBuckets(64, 50))
        assert_same_gradients(compute_gradients(model, batch, compiler), compute_gradients(model, batch))
        graph_counts.append(counters["stats"]["unique_graphs"])
    assert not compiler.failed and len(compiler.compiled) >= 7
    # Row-column attention has a variant for tall images, and the loss on every token has a variable length.
    # Mask targets start with fewer slots, so their count varies too.
    stable_graph_counts = graph_counts[1 if "anchor" in name or "two_stage" in name or name in MASK_CONFIGS else 0 :]
    assert len(set(stable_graph_counts)) == 1


def test_compilation_supports_dropout_and_recomputation():
    def compute_with_recomputation(recompute):
        cfg = build_small_config("ease_dino_r50", {"DROPOUT": 0.1})
        cfg.MODEL.RECOMPUTE_ACTIVATIONS = recompute
        torch.manual_seed(0)
        return compute_gradients(build_model(cfg), generate_records(), compiler)

    compiler = build_compiler("eager")
    assert_same_gradients(compute_with_recomputation(True), compute_with_recomputation(False))
    assert not compiler.failed


class BranchingAttention(torch.nn.Module):
    def forward(self, features):
        return features.position * (2 if features.tokens.sum() > 0 else 3)


def test_uncompilable_module_runs_eagerly(monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger(compilation.__name__), "handlers", [caplog.handler])
    model, batch, compiler = build_small_model("dino_r50"), generate_records(), build_compiler("eager")
    model.transformer.encoder.layers[0].attention = BranchingAttention()
    perturb_parameters(model.transformer, 0.02)  # initial sampling points lie on cell borders, a gradient discontinuity
    assert_same_gradients(compute_gradients(model, batch, compiler), compute_gradients(model, batch))
    assert "EncoderLayer.forward with BranchingAttention cannot be compiled" in caplog.text
    assert len(compiler.failed) == 1


def test_miscompiled_region_runs_eagerly(monkeypatch, caplog):
    def double_outputs(graph, _):
        return lambda *inputs: [2 * x if x.is_floating_point() else x for x in graph(*inputs)]

    monkeypatch.setattr(logging.getLogger(compilation.__name__), "handlers", [caplog.handler])
    backbone, x = build_small_model("dino_r50").backbone, torch.randn(2, 3, 64, 64)
    with use_compiler(build_compiler(double_outputs)):
        actual = backbone(x)
    torch.testing.assert_close(actual, backbone(x), atol=0, rtol=0)
    assert "compiled outputs differ from the eager ones by 100%" in caplog.text


def test_host_state_is_detected():
    module = torch.nn.Dropout()
    for action, message in [(random.random, "host random"), (lambda: setattr(module, "p", 0.2), "Dropout.p")]:
        with pytest.raises(RuntimeError, match=message), forbid_host_state(module):
            action()
    with EventStorage() as storage:
        with pytest.raises(AssertionError), forbid_host_state(module):
            get_event_storage()
        assert get_event_storage() is storage


def test_compile_setting_is_resolved(monkeypatch):
    def is_compiled(setting, pass_count):
        cfg = load_config("dino_r50", ["MODEL.DEVICE", "cpu", "MODEL.COMPILE", setting])
        return compilation.build_compiler(cfg, pass_count) is not None

    with pytest.raises(UserError, match="MODEL.COMPILE must be auto, True or False, not 'yes'"):
        is_compiled("yes", 1)
    with (
        torch._inductor.config.patch({"cpp.cxx": ("absent-c++",)}),
        pytest.raises(UserError, match=r"a C\+\+ compiler"),
    ):
        is_compiled(True, 1)
    assert not is_compiled("auto", 10**6)
    monkeypatch.setattr(compilation, "is_triton_usable", lambda _: True)
    monkeypatch.setattr(compilation, "has_cpp_compiler", lambda: True)
    cases = [("auto", 1000), ("auto", 88716), ("True", 1), (False, 88716)]
    assert [is_compiled(*case) for case in cases] == [False, True, True, False]


def test_bucketed_run_resumes_exactly_with_stored_size_multiple(shapes_dataset, tmp_path):
    opts = ["SOLVER.STEPS", "()", "SOLVER.WARMUP_ITERS", 0]
    train(build_train_arguments(shapes_dataset, tmp_path / "uninterrupted", *opts, "INPUT.SIZE_MULTIPLE", 64, steps=4))
    train(build_train_arguments(shapes_dataset, tmp_path / "resumed", *opts, "INPUT.SIZE_MULTIPLE", 64, steps=2))
    train(build_train_arguments(shapes_dataset, tmp_path / "resumed", "--resume", *opts, steps=4))
    torch.testing.assert_close(
        read_final_weights(tmp_path / "resumed"), read_final_weights(tmp_path / "uninterrupted"), atol=0, rtol=0
    )
    assert any(
        json.loads(line).get("padding_ratio", 0) > 1 for line in (tmp_path / "uninterrupted/metrics.json").open()
    )
