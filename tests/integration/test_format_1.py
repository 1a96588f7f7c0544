import json
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
import torch
from detectron2.modeling import build_model

from detr2proj import Predictor, load_config
from detr2proj.cli import train
from detr2proj.engine.run_spec import resolve_run
from detr2proj.engine.solver import build_optimizer
from detr2proj.engine.trainer import Trainer
from tests.support.models import (
    CONFIG_NAMES,
    ROOT,
    get_trainable_parameters,
)

FORMAT_1_DIRECTORY = ROOT / "tests" / "fixtures" / "format_1"


def test_format_1_loads_predicts_and_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMAT_1_DIRECTORY, tmp_path / "copy"))
    expected = json.loads(Path("expected.json").read_text())

    def assert_predictions_match(checkpoint, name, tolerance):
        instances = Predictor(checkpoint, opts=["MODEL.DEVICE", "cpu"])("images/data_0001.jpg", threshold=0)[:5]
        torch.testing.assert_close(
            instances.pred_boxes.tensor, torch.tensor(expected[name]["boxes"]), atol=tolerance, rtol=0
        )
        assert instances.pred_classes.tolist() == expected[name]["classes"]

    assert_predictions_match("model_0000003.pth", "saved", tolerance=0.002)
    trainer = Trainer(resolve_run(load_config("config.yaml"), training=True, resume=True))
    moments = {
        name: [
            zlib.crc32(trainer.optimizer.state[parameter][key].numpy().tobytes()) for key in ("exp_avg", "exp_avg_sq")
        ]
        for name, parameter in get_trainable_parameters(trainer.model).items()
    }
    assert moments == json.loads(FORMAT_1_DIRECTORY.with_name("format_1_moments.json").read_text())
    assert trainer.data_checksum == 3399255019
    train(["--config-file", "config.yaml", "--resume"])
    assert_predictions_match("model_final.pth", "resumed", tolerance=0.02)


def test_new_process_loads_checkpoint_without_traceback():
    code = "import sys; from detr2proj import Predictor; Predictor(sys.argv[1])"
    result = subprocess.run(
        [sys.executable, "-c", code, FORMAT_1_DIRECTORY / "model_0000003.pth"], capture_output=True, text=True
    )
    assert result.returncode == 0 and "Traceback" not in result.stderr


@pytest.mark.parametrize("name", CONFIG_NAMES)
def test_optimiser_groups_equal_manifest(name):
    """Optimiser state is stored by parameter index. Each group has its length and a CRC-32 of its names and shapes."""
    cfg = load_config(name, ["MODEL.DEVICE", "cpu"])
    model = build_model(cfg)
    names = {parameter: key for key, parameter in model.named_parameters()}
    groups = [
        [(names[p], tuple(p.shape)) for p in group["params"]] for group in build_optimizer(cfg, model).param_groups
    ]
    expected = json.loads((ROOT / "tests/fixtures/parameter_manifest.json").read_text())[name]
    assert [[len(group), zlib.crc32(repr(group).encode())] for group in groups] == expected
