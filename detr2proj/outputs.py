"""Output paths that never overwrite an existing file."""

import logging
import time
from itertools import count
from pathlib import Path

logger = logging.getLogger(__name__)


def find_unused_paths(requested: Path, *suffixes: str) -> list[Path]:
    """Returns `requested` with each of `suffixes`, numbered if necessary so that none of the paths exists."""
    requested.parent.mkdir(parents=True, exist_ok=True)
    stems = (requested.stem if number == 1 else f"{requested.stem}-{number}" for number in count(1))
    choices = ([requested.with_name(stem + suffix) for suffix in suffixes] for stem in stems)
    return next(paths for paths in choices if not any(path.exists() or path.is_symlink() for path in paths))


def rename_existing(path: Path, description: str) -> None:
    """Renames the file or directory at `path`, if there is one, to `NAME_until_TIME`."""
    if path.exists():
        renamed = path.with_name(f"{path.stem}_until_{time.strftime('%Y%m%d_%H%M%S')}{path.suffix}")
        path.rename(destination := find_unused_paths(renamed, path.suffix)[0])
        logger.warning(f"{description} is now {destination}.")
