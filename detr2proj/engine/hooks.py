"""Training hooks: weight averaging, checkpointing, evaluation and progress logging."""

import logging
import math
import signal
from collections.abc import Callable
from copy import deepcopy
from datetime import timedelta
from typing import Any

import torch
from detectron2.engine import HookBase
from detectron2.engine.hooks import EvalHook
from detectron2.utils import comm
from detectron2.utils.events import EventWriter, get_event_storage
from torch import distributed, nn

from ..checkpoint import DetrCheckpointer
from ..errors import TrainingInterrupted
from .evaluation.runner import Evaluation
from .step import TrainingStep

logger = logging.getLogger(__name__)


class MovingAverage(HookBase):
    """Updates `averaged`, the EMA model that is evaluated and saved. The hook's state dict is the raw weights."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        self.model, self.averaged, self.decay = model, deepcopy(model).requires_grad_(False), decay

    @torch.no_grad()
    def after_step(self) -> None:
        # The decay ramps up, so that the average of a short run does not stay near the initial weights.
        decay = min(self.decay, (1 + self.trainer.iter) / (10 + self.trainer.iter))
        pairs = [
            pair
            for pair in zip(self.averaged.parameters(), self.model.parameters(), strict=True)
            if pair[1].requires_grad
        ]
        for average, buffer in zip(self.averaged.buffers(), self.model.buffers(), strict=True):
            if buffer.is_floating_point():  # such as batch statistics
                pairs.append((average, buffer))  # type: ignore[arg-type]
            else:
                average.copy_(buffer)
        averages, values = zip(*pairs, strict=True)
        torch._foreach_lerp_(averages, values, 1 - decay)

    def state_dict(self) -> dict[str, Any]:
        return dict(self.model.state_dict())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(self.model.state_dict() | state)  # release 0.1 stored no criterion


class CheckpointHook(HookBase):
    """Saves periodically, at the last step, and on a stop signal. A signal to any process stops all processes."""

    def __init__(self, checkpointer: DetrCheckpointer, periods: list[int], keep_count: int, step: TrainingStep) -> None:
        self.checkpointer, self.keep_count = checkpointer, keep_count
        self.periods = [period for period in periods if period > 0]
        self.step, self.signal_number = step, 0

    def request_stop(self, number: int, _: Any) -> None:
        if number == self.signal_number == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C exits immediately
        self.signal_number = number

    def after_step(self) -> None:
        step, stop_signal = self.trainer.iter, self._all_reduce_signal()
        is_last = step + 1 == self.trainer.max_iter
        if is_last or stop_signal or any((step + 1) % period == 0 for period in self.periods):
            self.step.monitor.flush()  # raises before saving if training has diverged
            self.checkpointer.save("model_final" if is_last else f"model_{step:07d}", iteration=step)
            if not is_last:
                self.checkpointer.prune_checkpoints(self.keep_count)
            comm.synchronize()  # a slow save must not trigger the step's short timeout or overlap a process exit
        if stop_signal:
            logger.info(
                f"Stopped by {signal.Signals(stop_signal).name} after iteration {step}. Continue with --resume."
            )
            raise TrainingInterrupted(stop_signal)

    def _all_reduce_signal(self) -> int:
        """Returns the largest signal number of any process. Reduces on the CPU to avoid a device synchronisation."""
        number = torch.tensor(self.signal_number)
        if comm.get_world_size() > 1:
            distributed.all_reduce(number, distributed.ReduceOp.MAX, self.step.host_group)
        return int(number)


class StoppedEarly(BaseException):
    """Ends Detectron2's training loop, which would log an `Exception` as a failure."""


class EvaluationHook(EvalHook):
    """Evaluates every `period` steps and at the end. Saves the model with the best score.

    evaluate: takes a model and the step count. It is called for `checkpointer.model` and, if given, `raw_model`.
    early_stop_count: if above 0, training stops after this many evaluations without a new best score.
    """

    def __init__(
        self,
        period: int,
        evaluate: Callable[[Any, int], Evaluation],
        checkpointer: DetrCheckpointer,
        raw_model: nn.Module | None = None,
        early_stop_count: int = 0,
    ) -> None:
        super().__init__(period, self._evaluate_and_keep_best)
        self.evaluate, self.checkpointer = evaluate, checkpointer
        self.raw_model, self.early_stop_count = raw_model, early_stop_count
        self.latest = Evaluation({})

    def _evaluate_and_keep_best(self) -> dict[str, Any]:
        if self.raw_model is not None:  # first, so that the saved predictions are those of the averaged weights
            logger.info("Evaluating the raw weights, and then the averaged weights.")
            if not math.isnan(score := self._evaluate_model(self.raw_model).score):
                self.trainer.storage.put_scalar("raw_weights_score", score, smoothing_hint=False)
        self.latest = self._evaluate_model(self.checkpointer.model)
        return self.latest.results

    def _evaluate_model(self, model: nn.Module) -> Evaluation:
        iteration = self.last_completed_iteration
        if comm.get_world_size() > 1:  # each process has its own batch statistics, and only the first's are saved
            for name, buffer in model.named_buffers():
                if ".running_" in name:
                    distributed.broadcast(buffer, 0)
        evaluation = self.evaluate(model, iteration + 1)
        # The best score is stored in model_best.pth, so an interruption cannot separate the score from the weights.
        if comm.is_main_process() and evaluation.score > self.checkpointer.read_best_result().score:
            self.checkpointer.save_best(model, evaluation.score, iteration=iteration, threshold=evaluation.threshold)
        return evaluation

    def _stop_without_improvement(self) -> None:
        if not self.early_stop_count:
            return
        step = self.last_completed_iteration
        best = comm.all_gather(self.checkpointer.read_best_result() if comm.is_main_process() else None)[0]
        if best.score > 0 and step - best.iteration >= self.early_stop_count * self._period:
            logger.info(
                f"Stopping early: the best score, {best.score:.2f} in model_best.pth, is from iteration "
                f"{best.iteration}, and TEST.EARLY_STOP_COUNT is {self.early_stop_count}."
            )
            self.trainer.iter = step
            self.checkpointer.save("model_final", iteration=step, threshold=self.latest.threshold)
            raise StoppedEarly

    def before_train(self) -> None:
        start, self.last_completed_iteration = self.trainer.start_iter, self.trainer.start_iter - 1
        if self._period > 0 and 0 < start < self.trainer.max_iter and start % self._period == 0:
            self._do_eval()  # this evaluation may have been interrupted
            self._stop_without_improvement()

    def after_step(self) -> None:
        self.last_completed_iteration = self.trainer.iter
        step_count = self.trainer.iter + 1
        if self._period > 0 and step_count % self._period == 0 and step_count < self.trainer.max_iter:
            self._do_eval()
            self._stop_without_improvement()

    def after_train(self) -> None:
        if self.trainer.iter >= self.trainer.max_iter:  # EvalHook would also evaluate after a failed last step
            self._do_eval()
            self.checkpointer.store_threshold(self.latest.threshold)
        del self._func


class ProgressPrinter(EventWriter):
    """Logs a one-line progress summary. metrics.json and TensorBoard contain every loss term."""

    def __init__(self, max_iter: int, batch_size: int, window: int = 20) -> None:
        self.max_iter, self.batch_size, self.window = max_iter, batch_size, window

    def write(self) -> None:
        storage = get_event_storage()
        if storage.iter >= self.max_iter:
            return
        histories, parts = storage.histories(), [f"iter: {storage.iter}"]
        if "time" in histories:
            remaining = histories["time"].avg(1000) * (self.max_iter - storage.iter - 1)
            parts += [f"eta: {timedelta(seconds=round(remaining))}"]
            parts += [f"images/s: {self.batch_size / histories['time'].avg(self.window):.3g}"]
        for name in ("total_loss", "loss_ce", "loss_bbox", "loss_giou", "loss_mask", "loss_dice", "data_time"):
            if name in histories:
                parts += [f"{name}: {histories[name].median(self.window):.4g}"]
        if "lr" in histories:
            parts += [f"lr: {histories['lr'].latest():.3g}"]
        if torch.cuda.is_initialized():
            parts += [f"max_mem: {torch.cuda.max_memory_allocated() >> 20}M"]
        logger.info("  ".join(parts))
