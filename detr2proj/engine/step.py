"""One optimiser step, without host-device synchronisation."""

import logging
import time
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.engine import SimpleTrainer, TrainerBase
from detectron2.utils import comm
from torch import Tensor, distributed

from ..core.layers import create_device_tensor
from ..core.regions import use_compiler
from ..core.structures import Batch
from ..modeling.acceleration.compilation import build_compiler
from ..modeling.detector import DetrDetector
from .cuda_graphs import GraphCache
from .gradients import GradientBuffer
from .solver import get_max_gradient_norm
from .step_monitor import StepMonitor

logger = logging.getLogger(__name__)

_MAX_LOSS = 1e5  # an untrained model's total loss is about a hundred
_GRAPH_CAPACITY = 256  # the published recipes have about 130 shape buckets


class TrainingStep(SimpleTrainer):
    """Accumulates micro-batches, clips the whole model's gradient, and skips a step that is not finite."""

    def __init__(
        self, cfg: CfgNode, model: DetrDetector, optimizer: torch.optim.Optimizer, first_step: int = 0
    ) -> None:
        """Initialises the step. `optimizer` must be fused, so that it can skip an update on the device."""
        TrainerBase.__init__(self)  # SimpleTrainer would start loading before the first step is known
        self.model, self.device = model.train(), model.device
        local_batch_size = cfg.SOLVER.IMS_PER_BATCH // comm.get_world_size()
        self.pass_count = len(range(0, local_batch_size, cfg.SOLVER.MICRO_BATCH or local_batch_size))
        self.compiler = build_compiler(cfg, self.pass_count * (cfg.SOLVER.MAX_ITER - first_step))
        self.group: Any = None  # for tensors on the model's device
        self.host_group: Any = None
        if comm.get_world_size() > 1:
            comm.synchronize()
            # NCCL detects a failed machine only by timeout. Ranks stay synchronised, unless one is compiling.
            timeout = timedelta(minutes=2 if self.compiler is None else 10)
            if self.device.type == "cuda":
                self.group = distributed.new_group(timeout=timeout)
                self.host_group = distributed.new_group(timeout=timeout, backend="gloo")
            for tensor in model.state_dict().values():
                contiguous = tensor.contiguous()
                distributed.broadcast(contiguous, 0, self.group)
                tensor.copy_(contiguous)
        self.optimizer, self.max_norm, self.seed = optimizer, get_max_gradient_norm(cfg), cfg.SEED
        self.gradients, self.monitor = GradientBuffer(model.parameters()), StepMonitor()
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=model.training_precision == torch.float16)

        capacity = _GRAPH_CAPACITY if cfg.MODEL.CUDA_GRAPHS and cfg.INPUT.SIZE_MULTIPLE > 0 else 0
        self.graphs = GraphCache(self._run_pass, model, capacity, [self.gradients.flat])
        logger.info(
            f"Training in {str(model.training_precision).removeprefix('torch.')}; "
            f"compilation is {'on, so the first step takes minutes' if self.compiler else 'off'}; "
            f"CUDA graphs are {'on' if self.graphs.capacity else 'off'}."
        )

    def set_data_loader(self, data_loader: Iterable[Sequence[Batch]]) -> None:
        """Sets the batch source. Each item of `data_loader` contains the micro-batches of one optimiser step."""
        self._batches = iter(data_loader)

    def release_resources(self) -> None:
        """Stops the loader workers, and breaks the reference cycle that would keep the model and CUDA graphs alive."""
        del self._batches, self.graphs

    def run_step(self) -> None:
        start = time.perf_counter()
        batches = next(self._batches)
        data_time = time.perf_counter() - start

        losses = self._gather_rows(self._accumulate_gradients(batches))  # [processes, terms]
        self._sum_over_processes(self.gradients.flat)
        self.scaler.unscale_(self.optimizer)
        norm = self.gradients.clip_norm(self.max_norm)
        exploded, overflowed = ~(losses.sum(1) < _MAX_LOSS), ~norm.isfinite()
        skipped = exploded.any() | overflowed
        self.optimizer.found_inf = skipped.float()  # type: ignore[attr-defined]
        self.optimizer.step()

        # In float16 gradient overflow is expected: the scaler lowers its scale, down to 1.
        overflowed &= self.scaler.scale(torch.ones_like(norm)) <= 1
        self.scaler.update()
        pixel_counts = np.sum([_count_pixels(batch) for batch in batches], 0)
        self.monitor.submit_result(
            self.iter,
            [name for batch in batches for name in batch.file_names],
            self.loss_names,
            losses=losses,
            data_statistics=self._gather_rows(
                create_device_tensor([data_time, *pixel_counts], self.device, torch.float32)
            ),
            failed=torch.where(exploded.any(), exploded, overflowed),
            skipped=skipped,
        )

    def _accumulate_gradients(self, batches: Sequence[Batch]) -> Tensor:
        """Accumulates this rank's gradient contribution. The total is independent of how the batch is split."""
        self.gradients.flat.zero_()
        counts = torch.cat([batch.targets.counts for batch in batches if batch.targets is not None])
        object_count = self._sum_over_processes(create_device_tensor(counts.sum(), self.device))
        objects_per_pass = object_count.clamp(min=1) / (self.pass_count * comm.get_world_size())
        first_image, losses = comm.get_rank() * len(counts), []
        for batch in batches:
            torch.manual_seed(np.random.SeedSequence([self.seed, self.iter, first_image]).generate_state(1)[0])
            losses.append(self.graphs(batch._replace(file_names=()), objects_per_pass))
            first_image += len(batch.images if batch.image_to_lidar is None else batch.image_to_lidar)
        return torch.stack(losses).sum(0)

    def _run_pass(self, batch: Batch, objects_per_pass: Tensor) -> Tensor:
        """Runs the forward and backward pass on `batch`, without collectives, so that a CUDA graph can capture it."""
        with use_compiler(self.compiler):
            losses = self.model(batch, objects_per_pass)
        self.loss_names = list(losses)
        terms = torch.stack(list(losses.values())) / self.pass_count
        self.gradients.accumulate(self.scaler.scale(terms.sum() / comm.get_world_size()))
        return terms.detach()

    def _sum_over_processes(self, tensor: Tensor) -> Tensor:
        if comm.get_world_size() > 1:
            distributed.all_reduce(tensor, group=self.group)
        return tensor

    def _gather_rows(self, row: Tensor) -> Tensor:
        rows = row.new_zeros(comm.get_world_size(), len(row))
        rows[comm.get_rank()] = row
        return self._sum_over_processes(rows)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"scaler": self.scaler.state_dict(), "bad_steps": self.monitor.failed_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.monitor.failed_steps = state["bad_steps"]
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])


def _count_pixels(batch: Batch) -> tuple[int, int]:
    """Returns the pixel counts with and without padding. `batch` must be on the host."""
    padded_count = batch.images[:, 0].numel()
    return padded_count, padded_count if batch.sizes is None else int(batch.sizes.prod(1).sum())
