"""Lazy imports and error messages of the command-line entry point."""

import subprocess
import sys

import pytest
import torch

from detr2proj.cli.exit_status import format_error_message


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_help_skips_torch_numpy_and_detectron2_imports():
    code = "import atexit, sys; from detr2proj.cli import main; atexit.register(lambda: print(*sys.modules))"
    output_tokens = run_python(f"{code}; main(['predict', '--help'])").stdout.split()
    assert "--weights" in output_tokens and not {"torch", "numpy", "detectron2"} & set(output_tokens)


def test_missing_detectron2_error_names_install_command():
    code = "import sys; sys.modules['detectron2'] = None; from detr2proj.cli import main; main(['demo'])"
    result = run_python(code)
    assert (
        result.returncode == 1 and "detr2proj install-detectron2" in result.stderr and "Traceback" not in result.stderr
    )


def test_out_of_memory_error_suggests_config_keys():
    with pytest.raises(RuntimeError) as cpu_error:
        torch.empty(2**60, dtype=torch.uint8)
    for error in (cpu_error.value, torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")):
        assert all(key in format_error_message(error) for key in ("MICRO_BATCH", "RECOMPUTE_ACTIVATIONS", "PRECISION"))
