"""Export a model to ONNX, and verify its outputs against PyTorch."""

import io
from argparse import ArgumentParser, Namespace
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from ...errors import UserError
from .options import add_model_arguments, load_predictor

if TYPE_CHECKING:
    from ...data.dataset import DetectionDataset
    from ...inference.predictor import Predictor


def add_arguments(parser: ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("--output", required=True, type=Path, metavar="FILE.onnx")
    add("--precision", choices=("float32", "float16", "int8"), default="float32")
    add("--val-data", metavar="PATH", help="where float16 and int8 are scored (default: the run's validation data)")
    add("--calibration-data", metavar="PATH", help="labelled images that calibrate int8 (default: --val-data)")


def run_command(args: Namespace) -> None:
    if missing_packages := [name for name in ("onnx", "onnxscript", "onnxruntime") if find_spec(name) is None]:
        raise UserError(
            f"ONNX export requires packages that are not installed. Run: pip install {' '.join(missing_packages)}"
        )
    if args.output.suffix != ".onnx":
        raise UserError(f"--output must name a .onnx file, not '{args.output}'.")
    from ...data.catalog import DataSource
    from ...inference import onnx_precision
    from ...inference.onnx_export import build_graph, write_graph

    predictor = load_predictor(args, "MODEL.DEVICE", "cpu", "MODEL.PRECISION", "float32", "SOLVER.AMP.ENABLED", False)
    dataset = None if args.precision == "float32" else _open_validation_data(args, predictor)
    calibration_data = (
        args.calibration_data and DataSource(args.calibration_data, predictor.cfg.INPUT.APPLY_EXIF).open_dataset()
    )
    graph, match_ratio = build_graph(predictor)
    print(f"In float32, ONNX Runtime matches {match_ratio:.1%} of PyTorch's detections on other inputs.")
    if dataset is not None:
        if args.precision == "int8":
            converted = onnx_precision.quantise_to_int8(graph, predictor, calibration_data or dataset)
        else:
            converted = onnx_precision.convert_to_float16(graph)
        print(f"Scoring float32 and {args.precision} on the {len(dataset)} images of '{dataset.name}'.", flush=True)
        with redirect_stdout(io.StringIO()):  # COCO's summary tables
            float32_aps, converted_aps = (
                onnx_precision.score_graph(item, predictor, dataset) for item in (graph, converted)
            )
        for metric, ap in converted_aps.items():
            print(
                f"{metric} AP: {float32_aps[metric]:.2f} in float32, "
                f"{ap:.2f} in {args.precision} ({ap - float32_aps[metric]:+.2f})."
            )
        graph = converted
    write_graph(graph, args.output)
    print(f"Wrote {args.output}, {args.output.stat().st_size / 1e6:.0f} MB.")


def _open_validation_data(args: Namespace, predictor: "Predictor") -> "DetectionDataset":
    """Opens --val-data, or else the checkpoint's validation set, as --eval-only does."""
    from ...checkpoint import read_detector
    from ...engine.run_spec import open_validation_datasets

    weights = read_detector(args.weights)
    if args.val_data:
        predictor.cfg.DATASETS.TEST = (args.val_data,)
    elif not (weights.contents and predictor.cfg.DATASETS.TEST):
        raise UserError(f"--precision {args.precision} needs --val-data, on which its change in AP is measured.")
    datasets, _ = open_validation_datasets(predictor.cfg, weights)
    return next(iter(datasets.values()))
