"""Writes an evaluation's scores, error analysis, speed and model size to report.json and report.html."""

import json
import logging
import math
import resource
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.utils import comm

from ...modeling import DetrDetector
from .analysis import Analysis
from .graphics import draw_annotated_image
from .page import format_page

logger = logging.getLogger(__name__)


@contextmanager
def record_latencies(model: Any) -> Iterator[list[float]]:
    """Yields a list that collects the forward pass latency of `model` per image, in seconds."""
    seconds: list[float] = []

    def read_clock() -> float:
        if model.device.type == "cuda":
            torch.cuda.synchronize(model.device)
        return time.perf_counter()

    def record_pass(_: Any, inputs: tuple[Any, ...], outputs: list[Any]) -> None:
        seconds.extend([(read_clock() - seconds.pop()) / len(outputs)] * len(outputs))

    with (
        model.register_forward_pre_hook(lambda *_: seconds.append(read_clock())),
        model.register_forward_hook(record_pass),
    ):
        yield seconds


def _get_peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _format_scores(values: dict[str, float], class_names: list[str]) -> dict[str, Any]:
    scores = {name: None if math.isnan(value) else value for name, value in values.items()}
    summary: dict[str, Any] = {name: value for name, value in scores.items() if not name.startswith("AP-")}
    if "AP" in scores or "mAP" in scores:  # Detectron2 omits the AP of a single class
        summary["AP_per_class"] = {name: scores.get(f"AP-{name}", scores.get("AP")) for name in class_names}
    return summary


def measure_resources(model: DetrDetector, seconds: list[float]) -> dict[str, Any]:
    """Returns the speed, memory use and size of `model`, given the latencies from `record_latencies`."""
    steady_latencies = [value for value in seconds if value != seconds[0]] or seconds  # the first pass is warm-up
    measurements = {
        "latency_ms": 1000 * statistics.median(steady_latencies),
        "images_per_second": comm.get_world_size() / statistics.mean(steady_latencies),
        "peak_memory_mb": _get_peak_memory(model.device) / 1e6,
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
    }
    logger.info("  ".join(f"{name}: {round(value, 3)}" for name, value in measurements.items()))
    return measurements | {"device": str(model.device), "precision": str(model.precision).removeprefix("torch.")}


def write_report(
    directory: Path, cfg: CfgNode, results: dict[str, Any], analysis: Analysis | None, context: dict[str, Any]
) -> None:
    """Writes report.json and report.html to `directory`. `context` has the keys that describe the evaluation."""
    metrics = {metric: _format_scores(values, cfg.MODEL.DETR.CLASS_NAMES) for metric, values in results.items()}
    report, image_svgs = metrics.get("bbox", {}) | {key: value for key, value in metrics.items() if key != "bbox"}, []
    report |= context
    if analysis is not None:
        report |= analysis.build_summary()
        read_settings = cfg.INPUT.APPLY_EXIF, cfg.INPUT.BIT_DEPTH
        image_svgs = [draw_annotated_image(analysis, index, *read_settings) for index in analysis.find_worst_images()]
        logger.info(f"best_threshold: {report['best_threshold']}  best_f1: {report['best_f1']:.3f}")
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "report.json").write_text(json.dumps(report, indent=1))
    (directory / "report.html").write_text(format_page(report, metrics, image_svgs), "utf-8", "backslashreplace")
    logger.info(f"Saved the evaluation report to {directory / 'report.html'}")
