"""Training steps, training runs and inference on CUDA. The parity, precision and Triton tests also use a GPU."""

import json
import logging
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from detectron2.modeling import build_model
from detectron2.utils import comm
from detectron2.utils.events import EventStorage, get_event_storage

from detr2proj import Predictor
from detr2proj.cli import train
from detr2proj.core.structures import PairGate
from detr2proj.engine import cuda_graphs
from detr2proj.engine.step import TrainingStep
from detr2proj.modeling.tasks.collate import ShapeBuckets
from detr2proj.ops.attention import compute_attention
from detr2proj.ops.gated_attention import RelationGate
from tests.support.models import (
    REALTIME_CONFIGS,
    REPRESENTATIVE_CONFIGS,
    build_small_config,
    collate_records,
    generate_images,
    generate_records,
    perturb_parameters,
)
from tests.support.runs import build_train_arguments, read_final_weights

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("error:Triton cannot run"),
]
BUCKET_SIZES = {"wide": ((96, 128), (110, 80)), "tall": ((190, 64), (130, 60))}


@pytest.fixture(autouse=True)
def disabled_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def build_step(name, schedule, graphs, settings=None, precision="float32", compiled=False, edit_model=None):
    """`schedule` holds each step's micro-batches, as (bucket, object counts). The learning rate is 0."""
    cfg = build_small_config(name, settings)
    cfg.MODEL.merge_from_list(["DEVICE", "cuda", "PRECISION", precision, "CUDA_GRAPHS", graphs])
    cfg.MODEL.COMPILE, cfg.SEED, cfg.INPUT.SIZE_MULTIPLE = compiled, 1, 64
    cfg.SOLVER.IMS_PER_BATCH = 2 * len(schedule[0]) * comm.get_world_size()
    torch.manual_seed(0)
    model, buckets = build_model(cfg), ShapeBuckets.from_config(cfg)
    perturb_parameters(model.transformer, 0.02)
    if edit_model:
        edit_model(model)
    step = TrainingStep(cfg, model, torch.optim.SGD(model.parameters(), lr=0, fused=True))
    step.set_data_loader(
        [
            [
                collate_records(generate_records(counts, BUCKET_SIZES[bucket]), buckets)
                for bucket, counts in micro_batches
            ]
            for micro_batches in schedule
        ]
    )
    return step


def collect_results(step, step_count):
    """Returns the total loss and flat gradient of each step."""
    results = []
    with EventStorage() as storage:
        for step.iter in range(step_count):
            step.run_step()
            step.monitor.flush()
            results.append((storage.history("total_loss").latest(), step.gradients.flat.cpu()))
    return results


def assert_same_results(actual, expected, tolerance=1e-4):
    for (loss, gradient), (expected_loss, expected_gradient) in zip(actual, expected, strict=True):
        assert loss == pytest.approx(expected_loss, rel=tolerance / 10)
        assert (gradient - expected_gradient).norm() < tolerance * expected_gradient.norm()


ACCUMULATION_SCHEDULE = [
    [("wide", (2, 3)), ("tall", (1, 0))],
    [("wide", (0, 0)), ("wide", (20, 1))],
    [("tall", (4, 4)), ("wide", (1, 7))],
    [("tall", (0, 9)), ("tall", (3, 2))],
]


@pytest.mark.parametrize("name", [*REPRESENTATIVE_CONFIGS, "deformable_detr_r50_two_stage", *REALTIME_CONFIGS])
def test_replayed_steps_equal_eager_steps(name):
    eager, captured = (build_step(name, ACCUMULATION_SCHEDULE, graphs, {"DROPOUT": 0.1}) for graphs in (False, True))
    assert_same_results(collect_results(captured, 4), collect_results(eager, 4))
    assert len(captured.graphs.graphs) == 2 and not eager.graphs.graphs


def test_compiled_and_replayed_steps_equal_eager_steps():
    eager, optimised = (
        build_step("ease_dino_r50", ACCUMULATION_SCHEDULE, enabled, compiled=enabled) for enabled in (False, True)
    )
    assert_same_results(collect_results(optimised, 4), collect_results(eager, 4), tolerance=1e-3)
    assert len(optimised.graphs.graphs) == 2 and optimised.compiler.compiled and not optimised.compiler.failed


@pytest.mark.parametrize(("graphs", "precision"), [(False, "bfloat16"), (True, "bfloat16"), (True, "float16")])
@pytest.mark.parametrize("name", ["ease_dino_r50", "detr_r50", "ease_h_detr_r50"])
def test_step_never_synchronises(name, graphs, precision):
    step = build_step(name, ACCUMULATION_SCHEDULE * 2, graphs, precision=precision)
    with EventStorage():
        for step.iter in range(4):
            step.run_step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with EventStorage():
            for step.iter in range(4, 8):
                step.run_step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(step.graphs.graphs) == 2 * graphs and not step.monitor.failed_steps


def compare_in_process(rank, rendezvous):
    """Uses gloo, since NCCL requires one GPU per process. The processes capture in different steps."""
    torch.distributed.init_process_group("gloo", f"file://{rendezvous}", world_size=2, rank=rank)
    torch.backends.cudnn.allow_tf32 = False
    schedule = [[micro_batches[rank]] for micro_batches in ACCUMULATION_SCHEDULE]
    eager, captured = (collect_results(build_step("ease_dino_r50", schedule, graphs), 4) for graphs in (False, True))
    assert_same_results(captured, eager)
    assert torch.equal(*comm.all_gather(captured[-1][1]))
    torch.distributed.destroy_process_group()


def test_graph_replay_matches_eager_in_two_processes(tmp_path):
    torch.multiprocessing.spawn(compare_in_process, (tmp_path / "rendezvous",), nprocs=2)


class HostDependentNorm(torch.nn.LayerNorm):
    def __init__(self, compute_scale):
        super().__init__(64)
        self.compute_scale, self.call_count = compute_scale, 0

    def forward(self, x):
        return super().forward(x) * self.compute_scale(self, x)


def count_calls(module, _):
    module.call_count += 1
    return 1.0


@pytest.mark.parametrize(
    "compute_scale",
    [
        lambda _, x: 1 + 0.1 * x.mean().item(),
        lambda *_: 1 + 0.1 * get_event_storage().iter,
        lambda *_: 1 + 0 * random.random(),
        count_calls,
    ],
    ids=["item", "event_storage", "host_generator", "counter"],
)
def test_uncapturable_module_runs_eagerly(compute_scale, monkeypatch, caplog):
    def edit_model(model):
        model.transformer.decoder.heads.norm = HostDependentNorm(compute_scale).cuda()

    monkeypatch.setattr(logging.getLogger(cuda_graphs.__name__), "handlers", [caplog.handler])
    eager, captured = (
        build_step("dino_r50", ACCUMULATION_SCHEDULE, enabled, edit_model=edit_model) for enabled in (False, True)
    )
    assert_same_results(collect_results(captured, 4), collect_results(eager, 4))
    assert "with HostDependentNorm runs without CUDA graphs" in caplog.text


def test_gated_attention_stores_no_weight_matrix():
    query = torch.randn(1, 8, 4000, 32, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    weights = tuple(torch.randn(shape, device="cuda", requires_grad=True) for shape in [(16, 1), (16,), (8, 16), (8,)])
    gate = PairGate(4000, RelationGate(torch.rand(1, 4000, 4000, device="cuda"), weights))
    torch.cuda.reset_peak_memory_stats()
    initial_memory = torch.cuda.memory_allocated()
    compute_attention(query, query, query, gate=gate).sum().backward()
    assert torch.cuda.max_memory_allocated() - initial_memory < 8 * 4000 * 4000 / 2  # 1/4 of a bfloat16 weight matrix


@pytest.mark.parametrize("precision", ["auto", "float32", "float16"])
def test_run_trains_resumes_and_predicts_on_either_device(precision, shapes_dataset, tmp_path):
    opts = ["MODEL.DEVICE", "cuda", "MODEL.PRECISION", precision, "SOLVER.EMA.ENABLED", True, "SOLVER.STEPS", "()"]
    opts += ["MODEL.RECOMPUTE_ACTIVATIONS", True, "DATALOADER.NUM_WORKERS", 1, "TEST.EVAL_PERIOD", 2]
    opts += ["SOLVER.WARMUP_ITERS", 0]
    train(build_train_arguments(shapes_dataset, tmp_path, *opts, steps=3))
    initial_weights = read_final_weights(tmp_path)
    train(["--resume", *build_train_arguments(shapes_dataset, tmp_path, *opts, steps=6)])
    assert json.loads((tmp_path / "metrics.json").read_text().splitlines()[-1])["iteration"] >= 5
    log = (tmp_path / "log.txt").read_text()
    assert "CUDA graphs are on" in log and "without CUDA graphs" not in log
    if precision == "float32":  # atomic sums make two GPU runs differ by rounding
        train(build_train_arguments(shapes_dataset, tmp_path / "uninterrupted", *opts, steps=6))
        initial, resumed, uninterrupted = (
            torch.cat([tensor.flatten() for tensor in weights.values()])
            for weights in (
                initial_weights,
                read_final_weights(tmp_path),
                read_final_weights(tmp_path / "uninterrupted"),
            )
        )
        assert (resumed - uninterrupted).norm() < 0.1 * (uninterrupted - initial).norm()

    image = generate_images()[0].permute(1, 2, 0).numpy()
    cpu_scores, gpu_scores = (
        Predictor(tmp_path / "model_final.pth", opts=["MODEL.DEVICE", device])(image, threshold=0).scores
        for device in ("cpu", "cuda")
    )
    torch.testing.assert_close(gpu_scores[:5], cpu_scores[:5], atol=0.005, rtol=0)


def test_predictor_replays_repeated_sizes_from_multiple_threads(trained_run):
    eager, captured = (
        Predictor(trained_run / "model_final.pth", opts=["MODEL.DEVICE", "cuda", "MODEL.CUDA_GRAPHS", graphs])
        for graphs in (False, True)
    )
    images = [image.permute(1, 2, 0).numpy() for image in generate_images([(96, 128), (128, 64)] * 8)]
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(lambda image: captured(image, threshold=0), images))
    for instances, expected in zip(actual, eager(images, threshold=0), strict=True):
        torch.testing.assert_close(instances.scores, expected.scores)
        torch.testing.assert_close(instances.pred_boxes.tensor, expected.pred_boxes.tensor)
    assert len(captured._graphs.graphs) == 2

    calls = []
    captured.model.backbone.register_forward_hook(lambda *_: calls.append(1))
    captured(images[0])
    assert calls == [1]
