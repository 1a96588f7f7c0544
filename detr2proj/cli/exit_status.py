"""Maps expected failures to a short message and an exit status. Any other exception keeps its traceback."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import TrainingInterrupted, UserError

_RESUME_HINT = "--resume continues from the last checkpoint."
_MEMORY_HINT = (
    "Lower SOLVER.MICRO_BATCH, which keeps the batch size, or set MODEL.RECOMPUTE_ACTIVATIONS True, "
    "MODEL.PRECISION bfloat16 or, on a GPU, MODEL.CUDA_GRAPHS False."
)
_MESSAGE_BY_PATTERN = {
    r"out of memory|can't allocate memory": f"Out of memory. {_MEMORY_HINT}",
    r"No space left on device|Disk quota exceeded": f"The disk is full. Free some space; {_RESUME_HINT}",
    r"DataLoader worker \(pid|Pin memory thread exited|shared memory|/torch_\w+>": (
        f"A data loader worker died, possibly because memory or /dev/shm is exhausted. {_RESUME_HINT}"
    ),
    r"Connection (closed|reset) by peer|Broken pipe|NCCL.*(remote|abort)": f"A peer process exited. {_RESUME_HINT}",
}
_PATH_ERRORS = (PermissionError, FileExistsError, NotADirectoryError, IsADirectoryError)


def format_error_message(error: BaseException) -> str | None:
    if isinstance(error, (UserError, *_PATH_ERRORS)):
        return str(error)
    patterns = _MESSAGE_BY_PATTERN.items() if isinstance(error, RuntimeError | OSError) else ()
    matches = [message for pattern, message in patterns if re.search(pattern, str(error))]
    # PyTorch reports a full /dev/shm as "No space left on device" too.
    return matches[-1 if "/torch_" in str(error) else 0] if matches else None


@contextmanager
def exit_on_failure() -> Iterator[None]:
    try:
        yield
    except TrainingInterrupted as interruption:
        sys.exit(128 + interruption.signal_number)
    except Exception as error:
        if (message := format_error_message(error)) is None:
            raise
        sys.exit(f"Error: {message}")
