"""Times detr2proj against transformers. Each implementation runs in a subprocess, and their rounds are interleaved."""

import argparse
import itertools
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from detectron2.modeling import build_model
from sides import TRANSFORMERS_MODELS
from torch.utils.flop_counter import FlopCounterMode

from detr2proj import load_config
from detr2proj.cli.allocator import disable_heap_trimming
from detr2proj.config_loader import CONFIGS

DETR2PROJ_SIDE = "detr2proj+allocator"  # with the allocator settings of the CLI
DEFAULT_CONFIGS = [
    *("detr_r50", "conditional_detr_r50", "anchor_detr_r50", "deformable_detr_r50_two_stage"),
    *("h_detr_r50", "dino_r50", "ease_dino_r50"),
]


class Side(NamedTuple):
    name: str
    config: str
    precision: str


class Timing(NamedTuple):
    seconds: float
    gigabytes: float  # the cumulative peak of the process, so shapes must be in ascending order


def time_sides(
    sides: Sequence[Side], task: str, shapes: Sequence[str], args: argparse.Namespace
) -> Iterator[list[Timing]]:
    """Yields, per shape, the median timing of each side over `args.rounds` rounds, after one warm-up round."""
    with ExitStack() as stack:
        workers = []
        for side in sides:
            command = [sys.executable, str(Path(__file__).with_name("sides.py"))]
            command += [side.name, side.config, task, args.device, side.precision]
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            workers.append(stack.enter_context(process))
        for shape in shapes:
            rounds = [[_request_timing(worker, shape) for worker in workers] for _ in range(args.rounds + 1)]
            yield [
                Timing(statistics.median(timing.seconds for timing in side_timings), side_timings[-1].gigabytes)
                for side_timings in zip(*rounds[1:], strict=True)
            ]


def _request_timing(worker: subprocess.Popen, shape: str) -> Timing:
    assert worker.stdin and worker.stdout
    time.sleep(0.25)  # the threads of the previous worker spin for 0.2 s before they sleep
    print(shape.replace("x", " "), file=worker.stdin, flush=True)
    _, seconds, peak_bytes = next(line for line in worker.stdout if line.startswith("result")).split()
    return Timing(float(seconds), int(peak_bytes) / 1e9)


@cache
def measure_peak_flops(device: str, precision: str) -> float:
    """Returns the highest FLOP/s of 20 large convolutions, which approximates the peak throughput of `device`."""
    x, weight = (
        torch.randn(shape, device=device, dtype=getattr(torch, precision)).to(memory_format=torch.channels_last)
        for shape in ((1 if device == "cpu" else 64, 256, 96, 128), (256, 256, 3, 3))
    )
    seconds = []
    for _ in range(20):
        start = time.perf_counter()
        torch.conv2d(x, weight, padding=1)
        getattr(torch, device).synchronize()
        seconds.append(time.perf_counter() - start)
    return 2 * weight.numel() * x[:, 0].numel() / min(seconds)


@cache
def count_inference_flops(config: str, shape: str) -> int:
    """Counts the FLOPs of convolutions and matrix products, excluding deformable sampling."""
    name, *opts = config.split()
    model = build_model(load_config(CONFIGS / f"{name}.yaml", [*opts, "MODEL.DEVICE", "meta"])).eval()
    batch_size, *size = map(int, shape.split("x"))
    with FlopCounterMode(display=False) as counter:
        model.requires_grad_(False).run_on_images([torch.empty(3, *size)] * batch_size)
    return counter.get_total_flops()


def print_report(task: str, shapes: Sequence[str], args: argparse.Namespace) -> None:
    print(f"\n| {task} | Batch x height x width | Side | Time | Against ours | Peak memory | Of the limit |")
    print("|---" * 7 + "|")
    for precision, config in itertools.product(args.precisions, args.models):
        names = [DETR2PROJ_SIDE]
        if config in TRANSFORMERS_MODELS or (task, config) == ("panoptic", "detr_r50_panoptic"):
            names += ["transformers", "transformers+allocator"]
            names += ["predictor"] if task == "infer" else []
        sides = [Side(name, config, precision) for name in names if name == DETR2PROJ_SIDE or name in args.rivals]
        for shape, timings in zip(shapes, time_sides(sides, task, shapes, args), strict=True):
            ideal_seconds = task == "infer" and count_inference_flops(config, shape) / measure_peak_flops(
                args.device, precision
            )
            for side, (seconds, gigabytes) in zip(sides, timings, strict=True):
                utilisation = f"{ideal_seconds / seconds:.0%}" if ideal_seconds else ""
                measurements = (
                    f"{1e3 * seconds:.1f} ms | {seconds / timings[0].seconds:.2f}x | {gigabytes:.2f} GB | {utilisation}"
                )
                print(f"| {config}, {precision} | {shape} | {side.name} | {measurements} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_argument = parser.add_argument
    add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=["cpu", "cuda"])
    add_argument(
        "--models",
        nargs="+",
        default=DEFAULT_CONFIGS,
        help="config names, each with optional overrides in one quoted string",
    )
    add_argument("--precisions", nargs="+", default=["float32"])
    add_argument("--infer", nargs="*", default=["1x333x500", "1x800x1066", "4x640x480"], metavar="BxHxW")
    add_argument("--train", nargs="*", default=["2x640x853"], metavar="BxHxW")
    add_argument("--panoptic", nargs="*", default=[], metavar="BxHxW", help="with post-processing; for panoptic models")
    add_argument("--rivals", nargs="*", default=["transformers", "transformers+allocator", "predictor"])
    add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    disable_heap_trimming()
    for precision in args.precisions:
        peak_gflops = measure_peak_flops(args.device, precision) / 1e9
        print(f"{args.device}, {torch.get_num_threads()} threads, {precision}: the limit is {peak_gflops:.0f} GFLOP/s")
    for task in ("infer", "train", "panoptic"):
        if shapes := getattr(args, task):
            print_report(task, shapes, args)


if __name__ == "__main__":
    main()
