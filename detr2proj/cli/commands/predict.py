"""Detect objects in images and videos, and write annotated copies and JSON, or a labelled data set."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...errors import UserError
from .options import add_model_arguments, load_predictor, parse_fraction

if TYPE_CHECKING:
    from ...inference.predictor import Predictor

Detect = Callable[..., dict[str, Any]]


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", nargs="+", type=Path, metavar="INPUT", help="images, videos or directories; for 3D, nuScenes roots")
    add_model_arguments(parser)
    add("--output", required=True, type=Path, metavar="DIR")
    add("--threshold", type=parse_fraction, metavar="T", help="minimum score (default: the checkpoint's best, or 0.5)")
    add(
        "--nms",
        type=parse_fraction,
        nargs="?",
        const=0.5,
        metavar="IOU",
        help="apply non-maximum suppression at this IoU",
    )
    add("--all-labels", action="store_true", help="allow several classes per box, as in evaluation")
    add("--classes", nargs="+", metavar="NAME", help="keep only these classes")
    add("--tile-size", type=int, metavar="PIXELS", help="predict overlapping tiles (default: as in training)")
    add("--format", choices=("pictures", "coco", "yolo"), default="pictures", help="coco and yolo write a data set")


def run_command(args: Namespace) -> None:
    from ...data.images import IMAGE_SUFFIXES
    from ...engine.tiling import check_tiling
    from ...modeling.validation import uses_cameras
    from ...visualization.results import VIDEO_SUFFIXES, ResultWriter
    from ..file_names import list_inputs

    predictor = load_predictor(args)
    predictor.find_class_indices(args.classes or ())  # rejects an unknown name before any file is read
    if args.tile_size:
        check_tiling(predictor.model.task, args.tile_size)
    options = dict(nms=args.nms, tile_size=args.tile_size, classes=args.classes)
    detect = partial(predictor.predict, threshold=args.threshold, one_label=not args.all_labels, **options)
    if args.threshold is None:
        print(f"The score threshold is {predictor.threshold:.3f}. --threshold changes it.")
    if uses_cameras(predictor.cfg):
        return _predict_scenes(args, predictor, detect)
    files = list_inputs(args.inputs, IMAGE_SUFFIXES + VIDEO_SUFFIXES, args.output)
    if args.format != "pictures":
        return _write_dataset(args, predictor, detect, files)
    settings = predictor.cfg.INPUT
    writer = ResultWriter(detect, predictor.class_names, settings.APPLY_EXIF, settings.BIT_DEPTH)
    _process_files(files, writer.write_results, args.output)


def _process_files(files: list[tuple[Path, Path]], process: Callable[[Path, Path], None], output: Path) -> None:
    """Calls `process(file, output path)` for each file. A failure is reported, and does not stop the others."""
    from tqdm import tqdm

    output.mkdir(parents=True, exist_ok=True)
    failure_count = 0
    for file, relative_path in tqdm(files, unit="file"):
        try:
            process(file, output / relative_path)
        except UserError as error:
            failure_count += 1
            tqdm.write(f"Error: {error}", sys.stderr)
    print(f"Wrote the results for {len(files) - failure_count} file(s) to {output}/")
    if failure_count:
        raise UserError(f"{failure_count} of {len(files)} files could not be read; the errors are listed above.")


def _write_dataset(args: Namespace, predictor: "Predictor", detect: Detect, files: list[tuple[Path, Path]]) -> None:
    from ...data.images import count_pages
    from ...inference.labelling import LABEL_WRITERS
    from ...visualization.results import VIDEO_SUFFIXES

    def label_image(file: Path, _: Path) -> None:
        if file.suffix.lower() in VIDEO_SUFFIXES or count_pages(file) > 1:
            raise UserError(f"'{file}' has several frames, but --format {args.format} takes single images.")
        writer.add_image(file, detect(file)["instances"])

    with closing(LABEL_WRITERS[args.format](args.output, predictor.class_names)) as writer:
        _process_files(files, label_image, args.output)


def _predict_scenes(args: Namespace, predictor: "Predictor", detect: Detect) -> None:
    """Predicts each nuScenes root: its validation split if it has one, and otherwise all of it."""
    from tqdm import tqdm

    from ...data.multi_view.nuscenes import NuScenesSource
    from ...visualization.scenes import read_views, write_scene

    if args.format != "pictures":
        raise UserError(f"--format {args.format} cannot hold 3D boxes. --eval-only writes nuScenes' results file.")
    for root in args.inputs:
        dataset = NuScenesSource(str(root)).open_dataset("val")
        for record in (dataset[index] for index in tqdm(range(len(dataset)), unit="sample")):
            instances = detect(views := read_views(record), cameras=record["lidar_to_image"])["instances"]
            write_scene(record, views, instances, predictor.class_names, args.output)
        print(f"Wrote the results for {len(dataset)} sample(s) to {args.output}/")
