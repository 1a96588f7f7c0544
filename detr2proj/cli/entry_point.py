"""The DETR family and EASE-DETR on Detectron2."""

import logging
import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from importlib import import_module

from .. import __version__
from ..installation import require_detectron2
from .exit_status import exit_on_failure
from .imports import import_user_modules

COMMANDS = (
    "train",
    "compare",
    "predict",
    "inspect",
    "export",
    "share",
    "check-data",
    "flops",
    "demo",
    "install-detectron2",
)


def main(argv: Sequence[str] | None = None, command: Sequence[str] = ()) -> None:
    arguments = [*command, *(sys.argv[1:] if argv is None else argv)]
    parser = ArgumentParser(prog="detr2proj", description=__doc__)
    parser.add_argument("--version", action="version", version=f"detr2proj {__version__}")
    subparsers = parser.add_subparsers(title="commands", required=True)
    modules = {name: import_module(f".commands.{name.replace('-', '_')}", __package__) for name in COMMANDS}
    for name, module in modules.items():
        command_parser = subparsers.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command_parser)
        command_parser.add_argument(
            "--import",
            dest="imports",
            action="append",
            default=[],
            metavar="MODULE",
            help="a module or .py file that registers components or data sets; may be repeated",
        )
    if not arguments or arguments[0] not in modules:
        parser.parse_args(arguments or ["--help"])  # exits
    args = subparsers.choices[arguments[0]].parse_intermixed_args(arguments[1:])  # flags may follow KEY VALUE pairs
    _install_warning_handler()
    with exit_on_failure():
        if getattr(modules[arguments[0]], "REQUIRES_DETECTRON2", True):
            require_detectron2()
        import_user_modules(args.imports)
        modules[arguments[0]].run_command(args)


def _install_warning_handler() -> None:
    """Prints logged warnings to stderr. Training and evaluation replace this handler with Detectron2's."""
    handler = logging.StreamHandler()
    handler.setLevel(logging.WARNING)
    handler.setFormatter(logging.Formatter("Warning: %(message)s"))
    logging.getLogger("detr2proj").handlers[:] = [handler]


def train(argv: Sequence[str] | None = None) -> None:
    """Runs `detr2proj train`, for scripts that first register custom components or data sets."""
    main(argv, ["train"])
