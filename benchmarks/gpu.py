"""Times each GPU optimisation, the transformers baseline and the data loader. Uses a small model on a CPU.

Each case runs in a subprocess. The cases of a group warm up and compile concurrently, and are timed sequentially.
"""

import argparse
import logging
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from itertools import batched, product
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any, NamedTuple

import torch
from detectron2.config import CfgNode
from detectron2.modeling import build_model
from detectron2.utils.events import EventStorage
from sides import build_transformers_workload, create_records

from detr2proj import DetrCheckpointer, Predictor, load_config
from detr2proj.data.loader import build_train_loader, build_training_batches
from detr2proj.data.synthetic import write_shapes
from detr2proj.engine.run_spec import RunSpec, resolve_run
from detr2proj.engine.solver import build_optimizer
from detr2proj.engine.step import TrainingStep
from detr2proj.modeling import TASK
from detr2proj.modeling.tasks.collate import ShapeBuckets

Workload = list[Callable[[], Any]]  # one call per step

EAGER = "MODEL.PRECISION float32 INPUT.SIZE_MULTIPLE 0 MODEL.CUDA_GRAPHS False MODEL.COMPILE False"
BFLOAT16 = f"{EAGER} MODEL.PRECISION bfloat16"
BUCKETS = f"{BFLOAT16} INPUT.SIZE_MULTIPLE 64"
GRAPHS = f"{BUCKETS} MODEL.CUDA_GRAPHS True"
COMPILED = f"{GRAPHS} MODEL.COMPILE True"
EASE, TWO_STAGE = "ease_dino_r50", "deformable_detr_r50_two_stage"
REALTIME_SIDES = {"rtdetr_v2_s": 640, "dfine_s": 640, "rf_detr_s": 512}
# A CPU run is only a smoke test. It uses float32, since many CPUs emulate bfloat16 slowly.
SMALL_MODEL_OPTS = """
    INPUT.MIN_SIZE_TRAIN (96,128)  MODEL.PRECISION float32  MODEL.RESNETS.DEPTH 18  MODEL.RESNETS.RES2_OUT_CHANNELS 64
    MODEL.DETR.ENCODER.NUM_LAYERS 1  MODEL.DETR.DECODER.NUM_LAYERS 2  MODEL.DETR.QUERIES.NUM 50
"""


class Case(NamedTuple):
    task: str  # "recipe": training on augmented images; "train" and "infer": at one size
    config: str
    label: str
    opts: str = ""  # empty for transformers

    @property
    def compiles(self) -> bool:
        return self.opts == COMPILED or self.label.endswith("+compile")


CASES = [
    Case("recipe", EASE, "eager float32", EAGER),
    Case("recipe", EASE, "+ bfloat16", BFLOAT16),
    Case("recipe", EASE, "+ buckets", BUCKETS),
    Case("recipe", EASE, "+ CUDA graphs", GRAPHS),
    Case("recipe", EASE, "+ compilation", COMPILED),
    Case("recipe", "dino_r50", "the same, without EASE", COMPILED),
    Case("train", TWO_STAGE, "ours", COMPILED),
    Case("train", TWO_STAGE, "transformers"),
    Case("train", TWO_STAGE, "transformers+compile"),
    Case("infer", EASE, "eager float32", EAGER),
    Case("infer", EASE, "+ bfloat16 and CUDA graphs", GRAPHS),
    Case("infer", EASE, "+ compilation", COMPILED),
    Case("infer", TWO_STAGE, "ours", COMPILED),
    Case("infer", TWO_STAGE, "transformers"),
    Case("infer", TWO_STAGE, "transformers+compile"),
    *(
        Case(task, config, label, opts)
        for config in REALTIME_SIDES
        for task in ("train", "infer")
        for label, opts in (("ours", COMPILED), ("transformers", ""), ("transformers+compile", ""))
    ),
]


def list_overrides(opts: str, args: argparse.Namespace) -> list[str]:
    return [*opts.split(), "MODEL.DEVICE", args.device, *(SMALL_MODEL_OPTS.split() if args.device == "cpu" else ())]


def resolve_case(config: str, opts: str, args: argparse.Namespace) -> RunSpec:
    cfg = load_config(config, [*list_overrides(opts, args), "SEED", 0, "MODEL.WEIGHTS", ""])
    cfg.DATASETS.TRAIN, cfg.DATASETS.TEST = (args.data,), ()
    spec = resolve_run(cfg, training=True)
    cfg = load_config(spec.cfg)
    detr = cfg.MODEL.DETR  # the COCO class count, regardless of the dataset
    detr.NUM_CLASSES, detr.CLASS_NAMES = 80, [*detr.CLASS_NAMES, *map(str, range(80))][:80]
    return replace(spec, cfg=cfg)


def build_untrained_model(cfg: CfgNode) -> Any:
    """Run time is independent of the weights. Scaling the residual branches by 0.25 keeps activations finite."""
    model = build_model(cfg)
    for name, tensor in model.state_dict().items():
        if name.endswith("conv3.norm.weight"):
            tensor.fill_(0.25)
    return model


def create_images(case: Case, args: argparse.Namespace) -> torch.Tensor:
    size = (64, 128) if args.device == "cpu" else (800, 1066) if case.task == "infer" else (704, 896)
    if case.config in REALTIME_SIDES:
        size = (288, 288) if args.device == "cpu" else (REALTIME_SIDES[case.config],) * 2
    return torch.randint(256, (1 if case.task == "infer" else 2, *size, 3), dtype=torch.uint8).permute(0, 3, 1, 2)


def prepare_training(case: Case, args: argparse.Namespace) -> Workload:
    cfg = resolve_case(case.config, case.opts, args).cfg
    records = create_records(create_images(case, args)) * args.steps
    if case.task == "recipe":  # one process's images in a run on 8 GPUs; without buckets, in random pairs
        spec = resolve_case(case.config, BUCKETS, args)
        batches = build_training_batches(spec.cfg, spec.train_datasets)
        starts = (2 * (step % 8) for step in range(args.steps))
        records = [
            record
            for step, start in enumerate(starts)
            for record in batches.load_records(step, slice(start, start + 2))
        ]
        if not cfg.INPUT.SIZE_MULTIPLE:
            random.Random(0).shuffle(records)
    cfg.SOLVER.IMS_PER_BATCH = 2
    steps = [[TASK.build(cfg).collate_records(pair, ShapeBuckets.from_config(cfg))] for pair in batched(records, 2)]
    if args.device == "cuda":
        steps = torch.utils.data._utils.pin_memory.pin_memory(steps)
    model = build_untrained_model(cfg)
    trainer = TrainingStep(cfg, model, build_optimizer(cfg, model))
    trainer.set_data_loader(steps * 100)
    return [trainer.run_step] * len(steps)


def prepare_inference(case: Case, args: argparse.Namespace) -> Workload:
    """Returns end-to-end `Predictor` calls on decoded pixels, without resizing."""
    cfg = resolve_case(case.config, case.opts, args).cfg
    with tempfile.TemporaryDirectory() as cfg.OUTPUT_DIR:
        DetrCheckpointer(build_untrained_model(cfg), cfg).save("model")
        opts = [*list_overrides(case.opts, args), "INPUT.MIN_SIZE_TEST", 0]
        predictor = Predictor(f"{cfg.OUTPUT_DIR}/model.pth", opts=opts)
    pixels = create_images(case, args)[0].permute(1, 2, 0).numpy()
    return [lambda: predictor(pixels)] * args.steps


def prepare_case(case: Case, args: argparse.Namespace) -> Workload:
    if case.opts:
        return (prepare_inference if case.task == "infer" else prepare_training)(case, args)
    torch.backends.cudnn.benchmark = True  # the input size is fixed
    precision = "bfloat16" if args.device == "cuda" else "float32"
    workload = build_transformers_workload(case.label, case.config, case.task, args.device, precision)(
        create_images(case, args)
    )
    return [torch.set_grad_enabled(case.task == "train")(workload)] * min(args.steps, 10)


def time_workload(workload: Workload, device: str) -> float:
    """Returns seconds per call. Synchronises `device` only after the last call, as training does."""
    start = time.perf_counter()
    for call in workload:
        call()
    getattr(torch, device).synchronize()
    return (time.perf_counter() - start) / len(workload)


def serve_case(case: Case, args: argparse.Namespace, connection: Any) -> None:
    torch.set_num_threads(1)
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "3"
    fallbacks = BufferingHandler(capacity=100)  # records fallback warnings for the result row
    for name in ("detr2proj.engine.cuda_graphs", "detr2proj.modeling.acceleration.compilation"):
        logging.getLogger(name).addHandler(fallbacks)
    with tempfile.TemporaryDirectory() as os.environ["TORCHINDUCTOR_CACHE_DIR"], EventStorage():  # a cold cache
        workload = prepare_case(case, args)
        first_call_seconds = time_workload(workload[:1], args.device)
        for _ in range(2):  # a shape is captured the second time that it occurs
            time_workload(workload, args.device)
        torch.cuda.empty_cache()  # all cases share the GPU's memory
        connection.send("ready")
        connection.recv()
        seconds = statistics.median(time_workload(workload, args.device) for _ in range(args.rounds))
        memory = f"{torch.cuda.max_memory_reserved() / 1e9:.1f} GB" if args.device == "cuda" else ""
        images_per_second = (1 if case.task == "infer" else 2) / seconds
        note = f" ({fallbacks.buffer[0].getMessage()})" if fallbacks.buffer else ""
        connection.send(
            f"{1e3 * seconds:.1f} ms | {images_per_second:.1f} | {memory} | {first_call_seconds:.0f} s{note}"
        )


def time_loader(args: argparse.Namespace) -> str:
    spec = resolve_case(EASE, f"{BUCKETS} SOLVER.IMS_PER_BATCH 2 SOLVER.MAX_ITER {20 + 8 * args.steps}", args)
    loader = build_train_loader(spec.cfg, spec.train_datasets, TASK.build(spec.cfg))
    batch_timestamps = [time.perf_counter() for _ in loader][19:]
    images_per_second = 2 * (len(batch_timestamps) - 1) / (batch_timestamps[-1] - batch_timestamps[0])
    return f"The loader gives {images_per_second:.0f} images/s with {spec.cfg.DATALOADER.NUM_WORKERS} workers."


def run_cases(cases: list[Case], args: argparse.Namespace) -> None:
    context, deadline, workers = multiprocessing.get_context("spawn"), time.monotonic() + args.timeout, []
    for case in cases:
        connection, child_connection = context.Pipe()
        workers.append((context.Process(target=serve_case, args=(case, args, child_connection)), connection))
        workers[-1][0].start()
        child_connection.close()

    def receive_message(connection: Any, timeout: float | None) -> str | None:
        try:
            return connection.recv() if connection.poll(timeout) else None
        except EOFError:  # the process has printed its traceback
            return None

    ready = [receive_message(connection, max(deadline - time.monotonic(), 0)) for _, connection in workers]
    for (process, _), is_ready in zip(workers, ready, strict=True):
        if not is_ready:
            process.kill()
    for case, (process, connection), is_ready in zip(cases, workers, ready, strict=True):
        if is_ready:
            connection.send("start")
        measurements = (is_ready and receive_message(connection, None)) or "failed, or not ready within --timeout | | |"
        print(f"| {case.task} | {case.config} | {case.label} | {measurements} |", flush=True)
        process.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_argument = parser.add_argument
    add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=["cpu", "cuda"])
    add_argument("--data", metavar="PATH", help="a COCO file; by default, generated images of 480x640")
    add_argument("--steps", type=int, help="per round (default: 24 on a GPU, 2 on a CPU)")
    add_argument("--rounds", type=int, default=3)
    add_argument("--timeout", type=float, default=330, help="seconds for a group to warm up")
    add_argument(
        "--match", default="", metavar="TEXT", help="only the cases whose task, model or settings contain this"
    )
    add_argument("--no-compile", action="store_true", help="skip the cases that compile")
    args = parser.parse_args()
    args.steps = args.steps or (24 if args.device == "cuda" else 2)
    cases = [case for case in CASES if args.match in " ".join(case[:3])]
    if args.no_compile:
        cases = [case for case in cases if not case.compiles]

    with tempfile.TemporaryDirectory() as directory:
        if args.data is None:
            args.data = str(Path(directory, "train.json"))
            write_shapes(Path(args.data), count=64, seed=0, size=(480, 640))
        print(torch.cuda.get_device_name() if args.device == "cuda" else "CPU", f"with torch {torch.__version__}")
        print(time_loader(args), flush=True)
        print("| Task | Model | Settings | Time | Images/s | Peak memory | First call |\n" + "|---" * 7 + "|")
        for group in product((False, True), repeat=2):  # in groups, since their processes share the GPU's memory
            run_cases([case for case in cases if (case.config in REALTIME_SIDES, case.compiles) == group], args)


if __name__ == "__main__":
    main()
