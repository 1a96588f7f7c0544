"""Multi-process training and evaluation with the gloo backend."""

import json
import os
import signal
import socket
from functools import partial
from itertools import batched

import psutil
import pytest
import torch
from detectron2.modeling import build_model
from detectron2.utils import comm
from detectron2.utils.events import EventStorage

from detr2proj.cli import train
from detr2proj.engine.launch import Cluster, launch_processes
from detr2proj.engine.step import TrainingStep
from tests.support.models import build_small_config, collate_records, generate_records, get_trainable_parameters
from tests.support.runs import (
    build_train_arguments,
    read_final_weights,
    start_train_net,
    wait_for_exit,
    wait_for_output,
)

CASES = {
    "default": ("ease_h_detr_r50", {"ONE_TO_MANY.NUM": 9}, (2, 3, 1, 4)),
    "one process has only empty images": ("deformable_detr_r50", {"DROPOUT": 0}, (0, 0, 1, 0)),
    "stochastic": ("ease_dino_r50", {"DROPOUT": 0.1}, (0, 0, 1, 4)),
    "softmax": ("detr_r50", {}, (2, 3, 0, 4)),
}


def compute_gradients(case, micro_batch):
    name, settings, counts = CASES[case]
    cfg = build_small_config(name, settings)
    cfg.SEED, cfg.SOLVER.MICRO_BATCH, cfg.SOLVER.IMS_PER_BATCH = 1, micro_batch, 4
    torch.manual_seed(0)
    model, batch = build_model(cfg), generate_records(counts, [(96, 96)] * 4)
    step = TrainingStep(cfg, model, torch.optim.SGD(get_trainable_parameters(model).values(), lr=0, fused=True))
    images_per_rank = len(batch) // comm.get_world_size()
    chunks = batched(batch[comm.get_rank() * images_per_rank :][:images_per_rank], micro_batch or images_per_rank)
    step.set_data_loader([[collate_records(chunk) for chunk in chunks]] * 2)
    with EventStorage():
        for _ in range(2):  # the second step must not accumulate onto the gradient of the first
            step.run_step()
    return torch.cat([parameter.grad.flatten() for parameter in get_trainable_parameters(model).values()])


def save_gradients(path, _):
    results = {case: compute_gradients(case, micro_batch=1) for case in CASES}
    if comm.is_main_process():
        torch.save(results, path)


def test_distributed_and_accumulated_gradients_match_full_batch(tmp_path):
    launch_processes(
        partial(save_gradients, tmp_path / "gradients.pth"), build_small_config("dino_r50"), Cluster(2), None
    )
    for case, distributed_gradient in torch.load(tmp_path / "gradients.pth").items():
        for micro_batch in [1] if case in ("stochastic", "softmax") else [1, 3, 0]:
            assert (
                compute_gradients(case, micro_batch) - distributed_gradient
            ).norm() < 1e-4 * distributed_gradient.norm(), (case, micro_batch)


def test_two_machines_train_save_and_evaluate(shapes_dataset, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        flags = ["--num-machines", 2, "--dist-url", f"tcp://127.0.0.1:{probe.getsockname()[1]}"]
    machines = [
        start_train_net(build_train_arguments(shapes_dataset, tmp_path, *flags, "--machine-rank", rank))
        for rank in (0, 1)
    ]
    outputs = [wait_for_exit(machine) for machine in machines]
    assert [machine.returncode for machine in machines] == [0, 0], outputs
    assert "2 process(es)" in outputs[0] and "copypaste" in outputs[0] and read_final_weights(tmp_path)
    assert "Traceback" not in outputs[0] + outputs[1]


def test_torchrun_evaluation_matches_with_fewer_images_than_processes(shapes_dataset, trained_run, tmp_path):
    arguments = build_train_arguments(
        shapes_dataset, tmp_path, "--eval-only", "MODEL.WEIGHTS", trained_run / "model_final.pth"
    )
    process = start_train_net(
        arguments, ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=4"]
    )
    output = wait_for_exit(process)
    assert process.returncode == 0 and "4 process(es)" in output, output
    single_process, multi_process = (
        json.loads((directory / "inference/coco_instances_results.json").read_text())
        for directory in (trained_run, tmp_path)
    )
    assert [detection["image_id"] for detection in multi_process] == [
        detection["image_id"] for detection in single_process
    ]
    assert [detection["score"] for detection in multi_process] == pytest.approx(
        [detection["score"] for detection in single_process], abs=1e-6
    )


def test_resume_after_sigterm_matches_uninterrupted_run(shapes_dataset, tmp_path):
    def build_arguments(name):
        extra_arguments = ["--num-gpus", 2, "--resume", "DATALOADER.NUM_WORKERS", 1, "SOLVER.EMA.ENABLED", True]
        return build_train_arguments(
            shapes_dataset, tmp_path / name, *extra_arguments, "SOLVER.CHECKPOINT_PERIOD", 4, steps=30
        )

    train(build_arguments("uninterrupted"))
    for send_signal in (os.kill, os.killpg):  # the launcher only, then the process group with its loader workers
        process = start_train_net(build_arguments("interrupted"))
        wait_for_output(process, "Saving a checkpoint")
        send_signal(process.pid, signal.SIGTERM)
        output = wait_for_exit(process)
        assert process.returncode == 143 and "Traceback" not in output, output
    last_iteration = int((tmp_path / "interrupted/last_checkpoint").read_text()[6:13])
    assert f"Stopped by SIGTERM after iteration {last_iteration}" in (tmp_path / "interrupted/log.txt").read_text()
    train(build_arguments("interrupted"))
    assert f"Starting training from iteration {last_iteration + 1}" in (tmp_path / "interrupted/log.txt").read_text()
    torch.testing.assert_close(
        read_final_weights(tmp_path / "interrupted"), read_final_weights(tmp_path / "uninterrupted"), atol=0, rtol=0
    )


@pytest.mark.parametrize(
    ("extra_arguments", "marker", "message"),
    [
        (["--num-gpus", 2], "spawn_main", "was killed by SIGKILL"),
        (["DATALOADER.NUM_WORKERS", 1], "train_net.py", "data loader worker died"),
    ],
)
def test_killed_child_process_terminates_run_with_error(extra_arguments, marker, message, shapes_dataset, tmp_path):
    process = start_train_net(
        build_train_arguments(shapes_dataset, tmp_path, *extra_arguments, "SOLVER.CHECKPOINT_PERIOD", 5, steps=10000)
    )
    wait_for_output(process, "iter: 19")
    [child for child in psutil.Process(process.pid).children() if marker in " ".join(child.cmdline())][-1].kill()
    output = wait_for_exit(process)
    assert process.returncode == 1 and message in output and "Traceback" not in output, output
    assert torch.load(tmp_path / (tmp_path / "last_checkpoint").read_text())["iteration"] >= 19
