"""Command-line arguments common to several commands."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ...inference.predictor import Predictor


def parse_fraction(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise ArgumentTypeError(f"expected a number between 0 and 1, got {text}")
    return float(text)


def add_model_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--weights", required=True, help="a checkpoint, a transformers directory or hf://owner/name")
    parser.add_argument("--config-file", metavar="FILE", help="required only for official .pth files")
    parser.add_argument("--opts", nargs="+", default=[], metavar="KEY VALUE", help="config overrides")


def load_predictor(args: Namespace, *opts: object) -> "Predictor":
    from ...inference.predictor import Predictor
    from ..allocator import disable_heap_trimming

    disable_heap_trimming()
    return Predictor(args.weights, args.config_file, [*args.opts, *opts])
