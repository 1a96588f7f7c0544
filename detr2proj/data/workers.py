"""A data loader whose workers delegate signal handling and error reporting to the main process."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from detectron2.data.build import trivial_batch_collator
from torch.utils.data import DataLoader, Dataset

from ..errors import UserError

_PINNED_PREFETCH = 8  # batches per worker; keeps the GPU utilised while a worker sorts a window of steps


class BatchLoader(Dataset):
    """Yields `load_batch(index)` for each of `indices` in order, prefetched by `worker_count` processes."""

    def __init__(
        self, load_batch: Callable[[int], list[Any]], indices: range, worker_count: int, pin_memory: bool
    ) -> None:
        self.load_batch, self.indices, self.worker_count, self.pin_memory = (
            load_batch,
            indices,
            worker_count,
            pin_memory,
        )

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> list[Any] | UserError:
        try:
            return self.load_batch(self.indices[index])
        except UserError as error:
            return error  # if raised in a worker, PyTorch would add a traceback to the message

    def __iter__(self) -> Iterator[list[Any]]:
        uses_fork = self.worker_count > 0 and sys.platform == "linux"  # forked workers share the annotations
        loader = DataLoader(
            self,
            batch_size=None,
            num_workers=self.worker_count,
            collate_fn=trivial_batch_collator,
            pin_memory=self.pin_memory,
            prefetch_factor=_PINNED_PREFETCH if self.pin_memory and self.worker_count else None,
            worker_init_fn=_install_worker_signal_handlers if uses_fork else None,
            multiprocessing_context="fork" if uses_fork else None,
            generator=torch.Generator(),  # a separate generator leaves the global RNG state unchanged
        )
        try:
            for batch in loader:
                if isinstance(batch, UserError):
                    raise batch
                yield batch
        except (ConnectionError, EOFError):
            time.sleep(2)  # if a worker died while sending a batch, PyTorch raises a clearer error during this sleep
            raise


def _install_worker_signal_handlers(_worker_id: int) -> None:
    """Makes a worker exit only on a SIGTERM from its parent process.

    A job scheduler signals every process of a job, and a terminated worker would prevent the final checkpoint save.
    """
    for signal_number in (signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(signal_number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})

    def wait_for_parent_signal() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
            pass
        os._exit(0)

    threading.Thread(target=wait_for_parent_signal, daemon=True).start()
