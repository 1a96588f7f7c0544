"""The `--import` flag, which runs a user's module so that it can register components and data sets."""

import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from ..errors import UserError


def import_user_modules(names: Sequence[str]) -> None:
    """Imports `names`. Each is a module name, also searched in the working directory, or the path of a .py file."""
    for name in names:
        directory, module_name = (Path(name).parent, Path(name).stem) if name.endswith(".py") else (Path(), name)
        if name.endswith(".py") and not Path(name).is_file():
            raise UserError(f"--import {name}: the file does not exist.")
        sys.path.insert(0, str(directory.absolute()))
        try:
            imported_module = import_module(module_name)
        except ModuleNotFoundError as error:
            if not f"{module_name}.".startswith(f"{error.name}."):
                raise  # an import inside the user's module has failed
            raise UserError(f"--import {name}: no such module is installed or in the working directory.") from error
        if name.endswith(".py") and Path(imported_module.__file__ or "").resolve() != Path(name).resolve():
            raise UserError(
                f"--import {name}: another module named '{module_name}' is already imported. Rename the file."
            )
