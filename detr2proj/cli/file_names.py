"""Expands a command's input paths to a list of files."""

from collections.abc import Sequence
from pathlib import Path

from ..data.formats.paths import list_files
from ..errors import UserError

# These files are listed too, so that they are reported as unreadable instead of being skipped silently.
_UNSUPPORTED_SUFFIXES = (".heic", ".heif", ".dng", ".cr2", ".nef", ".arw")


def list_inputs(paths: Sequence[Path], suffixes: tuple[str, ...], output: Path) -> list[tuple[Path, Path]]:
    """Returns unique (input file, relative output path) pairs. Searches directories, skipping a nested `output`."""
    inputs: dict[Path, tuple[Path, Path]] = {}
    for path in paths:
        if not path.is_dir():
            inputs.setdefault(path.resolve(), (path, Path(path.name)))
            continue
        contains_output = path.resolve() in output.resolve().parents
        for file in list_files(path, suffixes + _UNSUPPORTED_SUFFIXES):
            if not (contains_output and output.resolve() in file.resolve().parents):
                inputs.setdefault(file.resolve(), (file, file.relative_to(path)))
    if not inputs:
        raise UserError(f"Found no images in {', '.join(map(str, paths))}. Supported suffixes: {', '.join(suffixes)}.")
    return list(inputs.values())
