"""Reads each step's results one step late, so that the host can queue work while the device runs."""

import logging
from dataclasses import dataclass

import torch
from detectron2.utils import comm
from detectron2.utils.events import get_event_storage
from torch import Tensor

from ..errors import UserError

logger = logging.getLogger(__name__)

_MAX_FAILED_STEPS, _FAILURE_WINDOW = 3, 20  # the run aborts after 3 failed steps within 20 steps


@dataclass(frozen=True)
class _StepResult:
    """One step's results. The tensors are valid after `copy_event` completes.

    All ranks have equal tensors, so all ranks take the same branch.
    """

    step: int
    file_names: list[str]
    loss_names: list[str]
    copy_event: torch.cuda.Event | None
    losses: Tensor  # [processes, terms]
    data_statistics: Tensor  # [processes, 3]: seconds waited for data, padded pixels and real pixels
    failed: Tensor  # [processes]: True where the loss or gradient counts towards divergence
    skipped: Tensor


class StepMonitor:
    """Logs losses, reports skipped steps, and ends a run that has diverged."""

    def __init__(self) -> None:
        self.failed_steps: list[int] = []
        self._pending: _StepResult | None = None

    def submit_result(self, step: int, file_names: list[str], loss_names: list[str], **tensors: Tensor) -> None:
        """Starts copying `tensors` to the host, then processes the previous step's result."""
        host_tensors = {name: tensor.to("cpu", non_blocking=tensor.is_cuda) for name, tensor in tensors.items()}
        copy_event = (
            torch.cuda.current_stream(tensors["losses"].device).record_event() if tensors["losses"].is_cuda else None
        )
        self.flush()
        self._pending = _StepResult(step, file_names, loss_names, copy_event, **host_tensors)

    def flush(self) -> None:
        """Processes the pending step. All processes must call this together."""
        result, self._pending = self._pending, None
        if result is None:
            return
        if result.copy_event is not None:
            result.copy_event.synchronize()
        if result.failed.any():
            self._report_failed_step(result)
        elif not result.skipped:
            losses = dict(zip(result.loss_names, result.losses.double().mean(0).tolist(), strict=True))
            data_times, padded_pixels, real_pixels = result.data_statistics.T
            get_event_storage().put_scalars(
                total_loss=sum(losses.values()),
                data_time=data_times.max(),
                padding_ratio=padded_pixels.sum() / real_pixels.sum(),
                **losses,
            )

    def _report_failed_step(self, result: _StepResult) -> None:
        per_process = zip(comm.all_gather(result.file_names), result.failed.tolist(), strict=True)
        files = ", ".join(name for names, failed in per_process if failed for name in names)
        self.failed_steps = [*(step for step in self.failed_steps if step > result.step - _FAILURE_WINDOW), result.step]
        message = f"At iteration {result.step} the loss or its gradient exploded or was not finite, on {files}."
        if len(self.failed_steps) >= _MAX_FAILED_STEPS:
            raise UserError(
                f"{message} Iterations {self.failed_steps[:-1]} also failed, so training has diverged; checkpoints "
                "are unchanged. Lower SOLVER.BASE_LR, add SOLVER.WARMUP_ITERS, or use bfloat16 rather than float16."
            )
        logger.warning(f"{message} That step was skipped.")
