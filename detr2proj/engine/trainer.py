"""Detectron2's DefaultTrainer, with this project's data loader, step, hooks and checkpoints."""

import logging
import weakref
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from detectron2.engine import DefaultTrainer, HookBase, TrainerBase
from detectron2.engine.hooks import IterationTimer, LRScheduler, PeriodicWriter
from detectron2.modeling import build_model
from detectron2.utils import comm
from detectron2.utils.events import EventWriter, JSONWriter, TensorboardXWriter

from ..checkpoint import DetrCheckpointer, load_detector
from ..data.loader import build_train_loader
from . import hooks, solver
from .evaluation.diagnostics import warn_of_too_few_queries, warn_of_training_images
from .evaluation.runner import check_metrics, evaluate_model
from .resume import compute_data_checksum
from .run_spec import RunSpec
from .signals import handle_stop_signals
from .step import TrainingStep
from .tiling import check_tiling

logger = logging.getLogger(__name__)


class Trainer(DefaultTrainer):
    build_model = staticmethod(build_model)
    build_optimizer = staticmethod(solver.build_optimizer)
    build_lr_scheduler = staticmethod(solver.build_lr_scheduler)
    build_train_loader = staticmethod(build_train_loader)

    def __init__(self, spec: RunSpec) -> None:
        cfg, checkpoint = spec.cfg, spec.weights if spec.is_resumed else None
        TrainerBase.__init__(self)  # DefaultTrainer hard-codes the step, the checkpointer and CUDA-only DDP
        self.cfg, self.start_iter, self.max_iter = cfg, 0, cfg.SOLVER.MAX_ITER
        self.datasets, self.data_checksum = spec.train_datasets, compute_data_checksum(spec.train_datasets)
        check_metrics(model := self.build_model(cfg))
        if cfg.INPUT.TILE_SIZE:
            check_tiling(model.task, cfg.INPUT.TILE_SIZE)
        if checkpoint is None:
            DetrCheckpointer(model, cfg).load_initial_weights(spec.weights or "")
        else:
            load_detector(model, cfg, checkpoint)
            groups = checkpoint.contents["trainer"]["_trainer"]["optimizer"]["param_groups"]
            if sum(len(group["params"]) for group in groups) < sum(p.requires_grad for p in model.parameters()):
                model.criterion.requires_grad_(False)  # the run began in release 0.1, which froze the criterion
        for dataset in spec.train_datasets:
            warn_of_too_few_queries(dataset, model.transformer.num_queries)
        for dataset in spec.validation_datasets.values():
            warn_of_training_images(dataset, spec.history)
        optimizer = self.build_optimizer(cfg, model)
        self.scheduler = self.build_lr_scheduler(cfg, optimizer)
        self._trainer = TrainingStep(cfg, model, optimizer, checkpoint.contents["iteration"] + 1 if checkpoint else 0)

        self.average = hooks.MovingAverage(model, cfg.SOLVER.EMA.DECAY) if cfg.SOLVER.EMA.ENABLED else None
        final_model: Any = model if self.average is None else self.average.averaged
        self.checkpointer = DetrCheckpointer(final_model, cfg, trainer=weakref.proxy(self))
        self.checkpointer.metadata["split"] = spec.history.to_state()
        # A checkpoint precedes each evaluation, so that a kill during a long evaluation loses no steps.
        periods = [cfg.SOLVER.CHECKPOINT_PERIOD, cfg.TEST.EVAL_PERIOD]
        self.checkpoint_hook = hooks.CheckpointHook(
            self.checkpointer, periods, cfg.SOLVER.CHECKPOINTS_KEPT, self._trainer
        )
        evaluate = partial(evaluate_model, replace(spec, weights=None))
        raw_model = None if self.average is None else model
        self.evaluator = hooks.EvaluationHook(
            cfg.TEST.EVAL_PERIOD, evaluate, self.checkpointer, raw_model, cfg.TEST.EARLY_STOP_COUNT
        )
        self.register_hooks(self.build_hooks())
        if checkpoint is not None:
            self.load_state_dict(checkpoint.contents["trainer"])
            logger.info(f"Resuming after iteration {self.iter}.")

    def build_hooks(self) -> list[HookBase | None]:
        writer = PeriodicWriter(self.build_writers()) if comm.is_main_process() else None
        return [IterationTimer(), LRScheduler(), self.average, self.checkpoint_hook, self.evaluator, writer]

    def build_writers(self) -> list[EventWriter]:
        return [
            hooks.ProgressPrinter(self.max_iter, self.cfg.SOLVER.IMS_PER_BATCH),
            JSONWriter(str(Path(self.cfg.OUTPUT_DIR, "metrics.json"))),
            TensorboardXWriter(self.cfg.OUTPUT_DIR),
        ]

    def train(self) -> dict[str, Any]:
        """Runs the training loop, and returns the results of the final evaluation."""
        with handle_stop_signals(self.checkpoint_hook.request_stop):
            loader = self.build_train_loader(self.cfg, self.datasets, self.model.task, self.start_iter)
            self._trainer.set_data_loader(loader)
            try:
                with suppress(hooks.StoppedEarly):
                    TrainerBase.train(self, self.start_iter, self.max_iter)
            finally:
                self._trainer.release_resources()
        return self.evaluator.latest.results

    def state_dict(self) -> dict[str, Any]:
        """Returns the trainer state, including the optimiser state that Detectron2 0.6 omits.

        The RNG state and the data position are derived from the iteration.
        """
        trainer_state = {"_trainer": self._trainer.state_dict(), "data_checksum": self.data_checksum}
        return TrainerBase.state_dict(self) | trainer_state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        TrainerBase.load_state_dict(self, state)
        self._trainer.load_state_dict(state["_trainer"])
        self.start_iter = self.iter + 1
        for group, learning_rate in zip(self.optimizer.param_groups, self.scheduler.get_lr(), strict=True):
            group["lr"] = learning_rate  # the schedule may have been changed
