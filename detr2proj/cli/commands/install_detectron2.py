"""Install Detectron2 into the current Python environment, without a compiler or a conda executable."""

from argparse import ArgumentParser, Namespace

from ...installation import install_detectron2

REQUIRES_DETECTRON2 = False


def add_arguments(parser: ArgumentParser) -> None:
    """The command has no arguments."""


def run_command(args: Namespace) -> None:
    print(install_detectron2())
