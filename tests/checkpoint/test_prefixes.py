"""MODEL.SKIP_WEIGHTS."""

import re

import pytest
import torch
from detectron2.modeling import build_model

from detr2proj import DetrCheckpointer, UserError, load_config
from detr2proj.checkpoint.prefixes import select_keys
from tests.support.checkpoints import save_untrained_model
from tests.support.models import build_small_config


@pytest.fixture(scope="module")
def dino_checkpoint(tmp_path_factory):
    torch.manual_seed(1)
    return save_untrained_model("dino_r50", tmp_path_factory.mktemp("dino"))


def load_changed_model(dino_checkpoint, settings, skip_weights):
    """Returns the state dict before and after loading."""
    cfg = load_config(build_small_config("dino_r50", settings), ["MODEL.SKIP_WEIGHTS", skip_weights])
    model = build_model(cfg)
    initial = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    DetrCheckpointer(model, cfg).load_initial_weights(dino_checkpoint)
    return initial, model.state_dict()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"DECODER.NUM_LAYERS": 4}, ["transformer.decoder.layers.3"]),
        ({"ENCODER.FUSE_MEMORY": True}, ["transformer.encoder.fusion"]),
        (
            {"DECODER.CROSS_ATTENTION": "dense"},
            [f"transformer.decoder.layers.*.cross_attention.{name}" for name in ("key", "offsets", "query", "weights")],
        ),
    ],
)
def test_mismatch_error_suggests_valid_skip_weights_value(settings, expected, dino_checkpoint):
    with pytest.raises(UserError, match="does not match") as error:
        load_changed_model(dino_checkpoint, settings, [])
    value = re.search(r'MODEL\.SKIP_WEIGHTS "(.*)"', str(error.value))[1]
    assert value == str(expected)
    initial, loaded = load_changed_model(dino_checkpoint, settings, value)
    torch.testing.assert_close(
        loaded,
        initial | {key: tensor for key, tensor in torch.load(dino_checkpoint)["model"].items() if key in loaded},
        atol=0,
        rtol=0,
    )


def test_skipped_weight_keeps_initial_value_despite_matching_shape(dino_checkpoint):
    initial, loaded = load_changed_model(dino_checkpoint, {}, ["transformer.neck"])
    stored = torch.load(dino_checkpoint)["model"]
    expected = {key: (initial if key.startswith("transformer.neck.") else stored)[key] for key in loaded}
    torch.testing.assert_close(loaded, expected, atol=0, rtol=0)
    assert not torch.equal(loaded[key := "transformer.neck.level_embedding"], stored[key])


def test_prefix_matches_complete_key_components():
    keys = ["layers.1.norm.weight", "layers.10.norm.weight", "layers.1.norm_2.weight"]
    assert select_keys(keys, ["layers.1.norm"]) == select_keys(keys, ["layers.1.norm."]) == {keys[0]}
    assert select_keys(keys, ["layers.*.norm"]) == set(keys[:2])
    with pytest.raises(UserError, match="'layer', which matches no weight"):
        select_keys(keys, ["layer"])
