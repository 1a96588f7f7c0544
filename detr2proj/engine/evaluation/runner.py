"""Evaluates a model on a run's validation sets, through Detectron2's `inference_on_dataset`."""

import logging
import math
from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from detectron2.config import CfgNode
from detectron2.evaluation import DatasetEvaluator, DatasetEvaluators, inference_on_dataset, print_csv_format
from detectron2.utils import comm

from ...data.dataset import DetectionDataset
from ...data.loader import build_test_loader
from ...errors import UserError
from ...modeling import DetrDetector
from ...outputs import rename_existing
from ..report.writer import measure_resources, record_latencies, write_report
from ..run_spec import RunSpec
from ..run_summary import Curve, read_run_summary
from ..tiling import TiledDetector
from .coco import DetrEvaluator
from .diagnostics import record_query_counts, warn_of_too_few_queries, warn_of_training_images
from .nuscenes import NuScenesEvaluator
from .panoptic import PanopticEvaluator

logger = logging.getLogger(__name__)

# Maps each name in `Task.metrics` to an evaluator factory, called with (data set, output directory, metrics).
EVALUATORS: dict[str, Callable[[DetectionDataset, Path, Sequence[str]], DatasetEvaluator]] = {
    "bbox": DetrEvaluator,
    "segm": DetrEvaluator,
    "panoptic_seg": PanopticEvaluator,
    "box3d": NuScenesEvaluator,
}
_SCORE_NAMES = {"panoptic_seg": "PQ", "box3d": "mAP"}  # the score that selects model_best.pth, if not "AP"


def check_metrics(model: DetrDetector) -> None:
    if not model.task.metrics or not set(model.task.metrics) <= EVALUATORS.keys():
        raise UserError(
            f"The task's metrics {model.task.metrics} must be among: {', '.join(EVALUATORS)}. "
            "Check the `metrics` attribute of the task that MODEL.DETR.TASK selects."
        )


class Evaluation(NamedTuple):
    """A model's results, which only the main process has. `score` and `threshold` are for DATASETS.TEST[0]."""

    results: dict[str, Any]  # `{metric: {"AP": ...}}`, as in Detectron2; with several data sets, one such dict per name
    score: float = math.nan  # of the task's first metric
    threshold: float | None = None  # the score threshold with the best F1


def run_evaluators(
    cfg: CfgNode, model: Any, dataset: DetectionDataset, directory: Path, allowed_metrics: Container[str] = EVALUATORS
) -> tuple[dict[str, Any], DatasetEvaluator]:
    """Returns the results of `model` on `dataset`, and the first evaluator. `model` has a `task`."""
    metrics = [metric for metric in EVALUATORS if metric in model.task.metrics and metric in allowed_metrics]
    factories = dict.fromkeys(EVALUATORS[metric] for metric in metrics)
    evaluators = [factory(dataset, directory, model.task.metrics) for factory in factories]
    return inference_on_dataset(model, build_test_loader(cfg, dataset), DatasetEvaluators(evaluators)), evaluators[0]


def evaluate_model(spec: RunSpec, model: DetrDetector, step_count: int | None = None) -> Evaluation:
    """Evaluates `model` and writes its reports. `step_count` is given during training, for the learning curves."""
    cfg, evaluations, root = spec.cfg, {}, Path(spec.cfg.OUTPUT_DIR, "inference")
    if comm.is_main_process() and (step_count is None or _contains_separate_evaluation(root)):
        rename_existing(root, "The earlier evaluation")
    detector, metric = TiledDetector(model, cfg) if cfg.INPUT.TILE_SIZE else model, model.task.metrics[0]
    for index, (name, dataset) in enumerate(spec.validation_datasets.items()):
        directory = root / (str(index) if len(spec.validation_datasets) > 1 else "")
        with record_query_counts(model) as query_counts, record_latencies(detector) as seconds:
            results, evaluator = run_evaluators(cfg, detector, dataset, directory)
        if not comm.is_main_process():
            evaluations[name] = Evaluation(results)
            continue
        logger.info(f"Evaluation results for {name} in csv format:")
        print_csv_format(results)
        if not cfg.INPUT.TILE_SIZE:
            warn_of_too_few_queries(dataset, model.transformer.num_queries, query_counts)
        score = results.get(metric, {}).get(_SCORE_NAMES.get(metric, "AP"), math.nan)
        context: dict[str, Any] = {
            "weights": spec.weights and spec.weights.source,
            "steps": step_count,
            "data": name,
            "images": len(dataset),
        }
        context["training_images"] = warn_of_training_images(dataset, spec.history)
        context["learning_curves"] = _read_learning_curves(spec, name, step_count, score, metric)
        analysis = evaluator.analyse_errors() if isinstance(evaluator, DetrEvaluator) else None
        threshold, f1 = (
            (analysis.threshold, analysis.f1) if analysis else getattr(evaluator, "best_threshold_and_f1", (None, 0.0))
        )
        context |= {"best_threshold": threshold, "best_f1": f1}
        write_report(directory, cfg, results, analysis, measure_resources(model, seconds) | context)
        evaluations[name] = Evaluation(results, score, threshold)
    first, *others = evaluations.values() or [Evaluation({})]
    return first._replace(results={name: item.results for name, item in evaluations.items()}) if others else first


def _contains_separate_evaluation(directory: Path) -> bool:
    """Returns whether an --eval-only command wrote `directory`. A run replaces only its own earlier evaluations."""
    return any(b'"weights": null' not in path.read_bytes() for path in directory.rglob("report.json"))


def _read_learning_curves(
    spec: RunSpec, name: str, step_count: int | None, score: float, metric: str
) -> dict[str, Curve]:
    """Returns the curves of this run or, for --eval-only, of the run whose directory holds the weights."""
    loss_curve: Curve = []
    score_curve: Curve = []
    with suppress(UserError):
        run = read_run_summary(spec.weights.path.parent if spec.weights else Path(spec.cfg.OUTPUT_DIR))
        key = f"{metric}/{_SCORE_NAMES.get(metric, 'AP')}"  # has the data set's name only if the run had several
        loss_curve, score_curve = run.loss_curve, run.curves.get(f"{name}/{key}") or run.curves.get(key, [])
    if step_count is not None:  # metrics.json lacks this evaluation, and may have later ones from before a resume
        score_curve = [*(point for point in score_curve if point[0] < step_count), (step_count, score)]
    curves = {"training loss": loss_curve, f"validation {_SCORE_NAMES.get(metric, 'AP')}": score_curve}
    return {name: [point for point in curve if math.isfinite(point[1])] for name, curve in curves.items()}
