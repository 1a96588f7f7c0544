"""Plot a model's cross-attention, its query statistics, and EASE's learned decay."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...errors import UserError
from .options import add_model_arguments, load_predictor, parse_fraction


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", nargs="+", type=Path, metavar="INPUT", help="image files or directories")
    add_model_arguments(parser)
    add("--output", required=True, type=Path, metavar="DIR")
    add("--threshold", type=parse_fraction, default=0.3, metavar="T", help="minimum detection score (default: 0.3)")
    add("--attention", type=int, default=4, metavar="N", help="number of images with attention plots (default: 4)")
    add("--limit", type=int, default=200, metavar="N", help="maximum number of images for statistics (default: 200)")


def run_command(args: Namespace) -> None:
    from tqdm import tqdm

    from ...data.images import IMAGE_SUFFIXES, read_image
    from ...outputs import find_unused_paths
    from ...visualization.inspection import generate_figures
    from ..file_names import list_inputs

    files = [file for file, _ in list_inputs(args.inputs, IMAGE_SUFFIXES, args.output)][: max(1, args.limit)]
    predictor = load_predictor(args, "MODEL.PRECISION", "float32", "SOLVER.AMP.ENABLED", False)
    failed_files = []

    def read_images() -> Iterator[tuple[str, Any]]:
        for file in tqdm(files, unit="image"):
            try:
                yield (
                    file.stem,
                    read_image(file, 1600, predictor.cfg.INPUT.APPLY_EXIF, predictor.cfg.INPUT.BIT_DEPTH)[0],
                )
            except UserError as error:
                failed_files.append(file)
                tqdm.write(f"Error: {error}", sys.stderr)

    for name, figure in generate_figures(predictor, read_images(), args.threshold, args.attention):
        (path,) = find_unused_paths(args.output / f"{name}.png", ".png")
        figure.savefig(path)
        tqdm.write(str(path))
    if failed_files:
        raise UserError(f"{len(failed_files)} of {len(files)} files could not be read; the errors are listed above.")
