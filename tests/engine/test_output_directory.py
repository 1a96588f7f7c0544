import os
import signal

import pytest

from detr2proj.cli import train
from tests.support.runs import build_train_arguments, start_train_net, wait_for_exit, wait_for_output


def test_train_backs_up_existing_config_file(shapes_dataset, tmp_path):
    (tmp_path / "config.yaml").write_text(content := "# mine\n_BASE_: ease_dino_tiny\n")
    train(build_train_arguments(shapes_dataset, tmp_path, "--config-file", tmp_path / "config.yaml", steps=1))
    train(build_train_arguments(shapes_dataset, tmp_path, "--resume", steps=2))
    assert [path.read_text() for path in tmp_path.glob("config_until_*")] == [content]


@pytest.mark.parametrize("signal_number", [signal.SIGHUP, signal.SIGUSR1])
def test_active_run_holds_lock_and_saves_on_signal(signal_number, shapes_dataset, tmp_path):
    process = start_train_net(build_train_arguments(shapes_dataset, tmp_path, "DATALOADER.NUM_WORKERS", 1, steps=10**6))
    wait_for_output(process, "iter: 19")
    with pytest.raises(SystemExit, match="Another run is training"):
        train(build_train_arguments(shapes_dataset, tmp_path, "--resume"))
    os.killpg(process.pid, signal_number)
    output = wait_for_exit(process)
    assert process.returncode == 128 + signal_number and (tmp_path / "last_checkpoint").exists(), output
