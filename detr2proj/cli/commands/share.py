"""Copy a checkpoint without its optimiser state, local paths and image fingerprints."""

from argparse import ArgumentParser, Namespace
from pathlib import Path


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--weights", required=True, help="a checkpoint of a training run")
    parser.add_argument("--output", required=True, type=Path, metavar="FILE.pth")


def run_command(args: Namespace) -> None:
    from ...checkpoint.sharing import write_shared_checkpoint

    write_shared_checkpoint(args.weights, args.output)
    print(f"Wrote {args.output}, {args.output.stat().st_size / 1e6:.0f} MB.")
