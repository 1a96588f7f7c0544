import json
import os
import pickle

import numpy as np
import omegaconf
import pytest
import torch
from detectron2.modeling import build_model
from safetensors.torch import save_file

from detr2proj import DetrCheckpointer, UserError
from detr2proj.checkpoint import files, read_weights
from tests.support.models import build_small_config
from tests.support.runs import (
    read_final_weights,
)


def test_read_weights_loads_detrex_and_sharded_checkpoints(trained_run, tmp_path):
    state = read_final_weights(trained_run)
    torch.save({"model": state, "trainer": {"betas": omegaconf.ListConfig([0.9, 0.999])}}, tmp_path / "detrex.pth")
    shard_by_key = {key: f"model-{index % 2}.safetensors" for index, key in enumerate(state)}
    for name in set(shard_by_key.values()):
        save_file({key: state[key] for key in state if shard_by_key[key] == name}, tmp_path / name)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_by_key}))
    for source in (tmp_path / "detrex.pth", tmp_path):
        torch.testing.assert_close(read_weights(str(source)).state, state, atol=0, rtol=0)


def test_hub_revision_is_requested(monkeypatch):
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda repository, name, revision: f"{repository}/{revision}/{name}"
    )
    assert str(files.locate_file("hf://owner/name@refs/pr/1")) == "owner/name/refs/pr/1/model.safetensors"


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_detectron2_pickle_loads_without_executing_code(protocol, tmp_path):
    cfg = build_small_config("dino_r50")
    arrays = {key: np.float32(tensor + 1) for key, tensor in build_model(cfg).backbone.state_dict().items()}
    (path := tmp_path / "R-18.pkl").write_bytes(pickle.dumps({"model": arrays, "__author__": "x"}, protocol))
    DetrCheckpointer(model := build_model(cfg), cfg).load_initial_weights(path)
    assert all(np.array_equal(tensor, arrays[key]) for key, tensor in model.backbone.state_dict().items())
    path.write_bytes(pickle.dumps({"model": arrays, "hook": os.getcwd}, protocol))
    with pytest.raises(UserError, match="unsafe"):
        read_weights(str(path))


def test_caffe2_backbone_requires_preprocessing_overrides(tmp_path):
    cfg = build_small_config("dino_r50")
    blobs = {}
    for key, tensor in build_model(cfg).backbone.state_dict().items():
        *path, parameter_name = key.replace(".norm", "_bn").split(".")
        suffix = {"weight": "s" if path[-1].endswith("_bn") else "w", "bias": "b"}.get(parameter_name)
        name = (
            "_".join(path).replace("stem_conv1_bn", "res_conv1_bn").replace("stem_", "").replace("shortcut", "branch1")
        )
        name = name.replace("conv1", "branch2a").replace("conv2", "branch2b") if path[0] != "stem" else name
        blobs |= {f"{name}_{suffix}": np.float32(tensor + 1)} if suffix else {}
    (path := tmp_path / "R-18.pkl").write_bytes(pickle.dumps(blobs, 2))
    with pytest.raises(UserError, match='needs these overrides: INPUT.FORMAT "BGR"'):
        DetrCheckpointer(build_model(cfg), cfg).load_initial_weights(path)
    cfg.merge_from_list([item for pair in read_weights(str(path)).settings.items() for item in pair])
    DetrCheckpointer(model := build_model(cfg), cfg).load_initial_weights(path)
    assert np.array_equal(model.backbone.res3[0].shortcut.weight.detach(), blobs["res3_0_branch1_w"])
