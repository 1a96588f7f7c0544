"""Manages a run's OUTPUT_DIR: the lock, the log file and config.yaml."""

import errno
import fcntl
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from detectron2.config import CfgNode
from detectron2.utils import comm
from detectron2.utils.logger import setup_logger

from ..checkpoint import Weights
from ..checkpoint.files import open_atomic_writer
from ..errors import TrainingInterrupted, UserError
from ..outputs import rename_existing


def create_output_directory(cfg: CfgNode) -> Path:
    try:
        (directory := Path(cfg.OUTPUT_DIR)).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot create OUTPUT_DIR '{cfg.OUTPUT_DIR}': {error}") from error
    return directory


@contextmanager
def lock_output_directory(directory: Path) -> Iterator[None]:
    """Holds a POSIX lock on `directory` in rank 0. Process exit releases the lock, and workers do not inherit it."""
    with ExitStack() as stack:
        is_locked = False
        if comm.is_main_process():
            file = stack.enter_context((directory / ".lock").open("a"))
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:  # any other code means that the file system has no locks
                is_locked = error.errno in (errno.EACCES, errno.EAGAIN)
        if any(comm.all_gather(is_locked)):
            raise UserError(f"Another run is training in '{directory}'. Stop it, or set another OUTPUT_DIR.")
        yield


@contextmanager
def redirect_logging(directory: Path) -> Iterator[None]:
    """Logs to log.txt and, on rank 0, to the console. Restores the loggers' earlier settings afterwards."""
    rank = comm.get_rank()
    loggers = [logging.getLogger(name) for name in ("detectron2", "fvcore", "detr2proj")]
    previous_settings = [(logger.handlers, logger.level, logger.propagate) for logger in loggers]
    path = directory / (f"log.txt.rank{rank}" if rank else "log.txt")
    file_handler = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
    file_handler.setFormatter(logging.Formatter("[%(asctime)s] %(name)s %(levelname)s: %(message)s", "%m/%d %H:%M:%S"))
    # Detectron2's trainer logs the traceback of every exception, and then raises it to the caller.
    file_handler.addFilter(lambda record: not (record.exc_info and record.exc_info[0] is TrainingInterrupted))
    for logger in loggers:
        logger.handlers = []
        for console_handler in setup_logger.__wrapped__(distributed_rank=rank, name=logger.name).handlers:
            console_handler.addFilter(lambda record: not record.exc_info)
        logger.addHandler(file_handler)
    try:
        yield
    finally:
        file_handler.close()
        for logger, (handlers, level, propagate) in zip(loggers, previous_settings, strict=True):
            logger.handlers, logger.propagate = handlers, propagate
            logger.setLevel(level)


def write_config(directory: Path, cfg: CfgNode, checkpoint: Weights | None) -> None:
    """Writes `cfg` to config.yaml in `directory`. Renames a different existing file, unless `checkpoint` stores it."""
    path, content = directory / "config.yaml", cfg.dump().encode()
    if path.exists() and path.read_bytes() not in (content, checkpoint and checkpoint.contents["config"].encode()):
        rename_existing(path, "The earlier config.yaml")
    with open_atomic_writer(path) as file:
        file.write(content)
