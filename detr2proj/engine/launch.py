"""Starts a run's processes, on GPUs or CPUs, directly or under torchrun.

Detectron2's launcher requires CUDA in 0.6, and does not forward signals to its workers.
"""

import atexit
import os
import pickle
import signal
import socket
import tempfile
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from detectron2.config import CfgNode
from detectron2.utils import comm
from detectron2.utils.file_io import PathManager
from torch import distributed, multiprocessing

from ..checkpoint.files import open_atomic_writer
from ..config_validation import check_device
from ..errors import TrainingInterrupted, UserError
from .signals import handle_stop_signals

_TIMEOUT = timedelta(minutes=30)  # per collective; other ranks wait while rank 0 runs COCO evaluation
_GRACE_SECONDS = 5


class Cluster(NamedTuple):
    per_machine: int = 1
    machines: int = 1
    machine_rank: int = 0
    url: str = "auto"


def launch_processes[Result](
    action: Callable[[CfgNode], Result], cfg: CfgNode, cluster: Cluster, set_up_process: Callable[[], None] | None
) -> Result:
    """Calls `action(cfg)` in every process, and returns the result of local rank 0."""
    under_torchrun = distributed.is_torchelastic_launched()
    if under_torchrun:
        per_machine, world_size, rank = (
            int(os.environ[name]) for name in ("LOCAL_WORLD_SIZE", "WORLD_SIZE", "GROUP_RANK")
        )
        if world_size % per_machine or int(os.environ["RANK"]) // per_machine != rank:
            raise UserError(
                "Every machine must run the same number of processes, but torchrun set "
                f"WORLD_SIZE={world_size}, LOCAL_WORLD_SIZE={per_machine}, GROUP_RANK={rank} "
                f"and RANK={os.environ['RANK']}."
            )
        cluster = Cluster(per_machine, world_size // per_machine, rank, "env://")
    elif (task_count := int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))) > cluster.machines:
        raise UserError(
            f"srun started {task_count} tasks, and each would be a separate run. Start one task per machine, with "
            "--num-gpus N, and for several machines --num-machines, --machine-rank $SLURM_NODEID and --dist-url. "
            "For independent runs with different OUTPUT_DIRs, unset SLURM_STEP_NUM_TASKS."
        )
    if cluster.per_machine < 1 or not 0 <= cluster.machine_rank < cluster.machines:
        raise UserError(
            "--num-gpus must be at least 1, and --machine-rank must be in [0, --num-machines); got "
            f"--num-gpus {cluster.per_machine}, --machine-rank {cluster.machine_rank} "
            f"and --num-machines {cluster.machines}."
        )
    check_device(cfg, cluster.per_machine)
    if cluster.url == "auto" and cluster.machines > 1:
        raise UserError(
            f"--num-machines {cluster.machines} requires --dist-url tcp://HOST:PORT (the address of machine 0), "
            "got 'auto'."
        )

    if under_torchrun or cluster.per_machine == 1:
        return _run_process(action, cfg, cluster, int(os.environ["LOCAL_RANK"]) if under_torchrun else 0)
    if cluster.url == "auto":
        with socket.create_server(("127.0.0.1", 0)) as probe:
            cluster = cluster._replace(url=f"tcp://127.0.0.1:{probe.getsockname()[1]}")
    return _spawn_processes(partial(_run_process, action, cfg, cluster), cluster.per_machine, set_up_process)


def _spawn_processes[Result](
    run_process: Callable[[int], Result], process_count: int, set_up_process: Callable[[], None] | None
) -> Result:
    with tempfile.TemporaryDirectory() as directory:
        arguments = (run_process, set_up_process, Path(directory))
        context = multiprocessing.start_processes(_run_spawned_process, arguments, process_count, join=False)
        received_signals, failure = _wait_for_processes(context)
        outcomes = [pickle.loads(path.read_bytes()) for path in sorted(Path(directory).glob("*.pickle"))]
    errors = [outcome for outcome in outcomes if isinstance(outcome, Exception)]
    if failure is None and not errors and len(outcomes) == process_count:
        return outcomes[0]
    if user_errors := [error for error in errors if isinstance(error, UserError)]:
        raise user_errors[0]
    if received_signals:
        raise TrainingInterrupted(received_signals[0])
    if errors:
        raise errors[0]
    if isinstance(failure, multiprocessing.ProcessExitedException) and failure.signal_name:
        raise UserError(
            f"Process {failure.error_index} was killed by {failure.signal_name}, possibly because memory is "
            "exhausted. --resume continues from the last checkpoint."
        )
    raise RuntimeError(str(failure or "A spawned process exited without a result."))


def _wait_for_processes(context: multiprocessing.ProcessContext) -> tuple[list[int], Exception | None]:
    """Forwards stop signals to the processes. Returns the signals received, and the first failure, if any."""
    received_signals: list[int] = []

    def forward_signal(number: int, _: object) -> None:
        force_kill = number == signal.SIGINT and number in received_signals
        received_signals.append(number)
        for process in context.processes:
            process.kill() if force_kill else process.terminate()

    try:
        with handle_stop_signals(forward_signal):
            while not context.join(grace_period=_GRACE_SECONDS):
                pass
    except (multiprocessing.ProcessExitedException, multiprocessing.ProcessRaisedException) as failure:
        return received_signals, failure
    return received_signals, None


def _run_spawned_process(
    local_rank: int, run_process: Callable[[int], object], set_up_process: Callable[[], None] | None, directory: Path
) -> None:
    """Writes the result, or an exception that the caller handles, to a file in `directory` for the parent process."""

    def write_outcome(outcome: object) -> None:
        with open_atomic_writer(directory / f"{local_rank:04d}.pickle") as file:
            pickle.dump(outcome, file)

    PathManager.set_logging(False)  # as add_detr_config does, which a spawned process has not called
    try:
        if set_up_process is not None:
            set_up_process()
        write_outcome(run_process(local_rank))
    except (UserError, TrainingInterrupted) as error:
        write_outcome(error)
        raise


def _run_process[Result](
    action: Callable[[CfgNode], Result], cfg: CfgNode, cluster: Cluster, local_rank: int
) -> Result:
    is_distributed, device = cluster.per_machine * cluster.machines > 1, torch.device(cfg.MODEL.DEVICE)
    atexit.unregister(distributed.destroy_process_group)  # after a failure, destroying the group could block
    if is_distributed and not distributed.is_initialized():
        _join_process_group(local_rank, cluster, on_gpu=device.type == "cuda")
    with torch.cuda.device(device) if device.type == "cuda" and device.index is not None else nullcontext():
        result = action(cfg)
    if is_distributed:
        comm.synchronize()  # gloo aborts a process that exits while its last message is still being released
        if cluster.url == "env://":  # torchrun's rendezvous cannot be repeated, so later calls reuse the group
            atexit.register(distributed.destroy_process_group)
        else:
            distributed.destroy_process_group()
            comm._get_global_gloo_group.cache_clear()
    return result


def _join_process_group(local_rank: int, cluster: Cluster, on_gpu: bool) -> None:
    warnings.filterwarnings("ignore", "TypedStorage is deprecated")  # by Detectron2 0.6's gather, in every process
    if on_gpu:
        torch.cuda.set_device(local_rank)
    elif "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // cluster.per_machine))
    distributed.init_process_group(
        "nccl" if on_gpu else "gloo",
        init_method=cluster.url,
        world_size=cluster.per_machine * cluster.machines,
        rank=cluster.machine_rank * cluster.per_machine + local_rank,
        timeout=_TIMEOUT,
    )
    comm._LOCAL_PROCESS_GROUP, _ = distributed.new_subgroups(cluster.per_machine)
    comm.synchronize()
