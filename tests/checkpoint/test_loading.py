import argparse

import cases
import numpy as np
import pytest
import torch
from detectron2.modeling import build_model
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from detr2proj import DetrCheckpointer, Predictor, UserError, load_config
from detr2proj.checkpoint import read_weights
from tests.support.models import build_official_opts, build_small_config, get_config_path


@pytest.fixture(scope="module")
def dino_state():
    return cases.checkpoint("dino_r50_4scale", seed=3)


def build_checkpointer(name, *opts):
    cfg = load_config(get_config_path(name), ["MODEL.DEVICE", "cpu", *build_official_opts(name), *opts])
    return DetrCheckpointer(build_model(cfg), cfg)


def test_dino_checkpoint_initialises_all_ease_weights_except_gates(dino_state, checkpoint_path):
    torch.save(
        {"model": dino_state, "optimizer": {"state": {}}, "best": np.float64(0.49), "seen": np.arange(3)},
        checkpoint_path,
    )
    checkpointer = build_checkpointer("ease_dino_r50")
    initial_state = {key: tensor.clone() for key, tensor in checkpointer.model.state_dict().items()}
    with pytest.raises(UserError, match="missing: transformer.decoder.plugin"):
        checkpointer.load(checkpoint_path)  # evaluation must reject untrained gates
    checkpointer.load_initial_weights(checkpoint_path)
    unchanged_keys = {
        key for key, tensor in checkpointer.model.state_dict().items() if torch.equal(tensor, initial_state[key])
    }
    assert unchanged_keys == {key for key in initial_state if ".plugin." in key} != set()


@pytest.mark.parametrize(
    ("modify_state", "message"),
    [
        (
            lambda state: state.pop("transformer.enc_output.bias"),
            "missing: transformer.query_init.project.bias",
        ),
        (
            lambda state: state.pop("backbone.0.body.bn1.running_var"),
            "missing: backbone.stem.conv1.norm.running_var",
        ),
        (
            lambda state: state.update({"mask_head.weight": torch.ones(1)}),
            "not in the model: mask_head.weight",
        ),
        (
            lambda state: state.update({"transformer.level_embed": torch.ones(5, 256)}),
            r"level_embedding \(\[5, 256\]",
        ),
        (
            lambda state: state.update({"class_embed.2.bias": torch.ones(91)}),
            "'class_embed.2.bias' must equal another weight",
        ),
    ],
)
def test_load_rejects_missing_unexpected_or_mismatched_weights(dino_state, checkpoint_path, modify_state, message):
    state = dict(dino_state)
    modify_state(state)
    torch.save({"model": state}, checkpoint_path)
    checkpointer = build_checkpointer("dino_r50")
    for load in (checkpointer.load, checkpointer.load_initial_weights):
        with pytest.raises(UserError, match=message):
            load(checkpoint_path)


@pytest.mark.parametrize(
    ("case", "config", "message"),
    [
        ("deformable_detr_r50", "deformable_detr_r50_refine", "missing: transformer.decoder.heads"),
        ("deformable_detr_r50_refine", "deformable_detr_r50", "not in the model: transformer.decoder.heads"),
        ("detr_r50", "detr_r50_dc5", "RES5_DILATION is 2"),
    ],
)
def test_load_rejects_checkpoint_of_other_variant(case, config, message, checkpoint_path):
    contents = {"model": cases.checkpoint(case, seed=0), "args": argparse.Namespace(dilation=False)}
    torch.save(contents, checkpoint_path, _use_new_zipfile_serialization=False)  # format of the oldest official files
    with pytest.raises(UserError, match=message):
        build_checkpointer(config).load(checkpoint_path)


def test_read_weights_rejects_newer_format_version(checkpoint_path):
    torch.save({"format_version": 99}, checkpoint_path)
    with pytest.raises(UserError, match="Upgrade"):
        read_weights(str(checkpoint_path))


def test_failed_save_preserves_previous_checkpoint(tmp_path):
    cfg = build_small_config("dino_r50")
    cfg.OUTPUT_DIR = str(tmp_path)
    checkpointer = DetrCheckpointer(build_model(cfg), cfg)
    checkpointer.save("model", note="first")
    with pytest.raises(TypeError, match="cannot pickle"):
        checkpointer.save("model", note=(letter for letter in "second"))
    assert checkpointer.load(checkpointer.get_checkpoint_file())["note"] == "first"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["last_checkpoint", "model.pth"]


def test_official_weights_predict_coco_classes_by_default(dino_state, checkpoint_path):
    torch.save({"model": dino_state}, checkpoint_path)
    with pytest.raises(UserError, match="contains no config"):
        Predictor(checkpoint_path)
    predictor = Predictor(
        checkpoint_path, get_config_path("dino_r50"), [*build_official_opts("dino"), "INPUT.MIN_SIZE_TEST", 128]
    )
    instances = predictor(cases.images([(90, 120)], seed=0)[0], threshold=0)
    assert len(instances) == 300 and instances.pred_classes.max() < 80 and instances.image_size == (90, 120)
    assert predictor.class_names[0::79] == ["person", "toothbrush"]


@pytest.mark.parametrize(
    ("name", "opts"),
    [
        ("resnet18.tv_in1k", ["MODEL.RESNETS.DEPTH", 18, "MODEL.RESNETS.RES2_OUT_CHANNELS", 64]),
        ("resnet50.tv_in1k", []),
        ("resnet18.tv_in1k", ["MODEL.BACKBONE.NAME", "build_timm_backbone"]),
        ("swin_tiny_patch4_window7_224.ms_in1k", ["MODEL.BACKBONE.NAME", "build_timm_backbone"]),
    ],
)
def test_imagenet_weights_reproduce_timm_features(name, opts):
    import timm

    checkpointer = build_checkpointer("dino_r50", *opts, "MODEL.TIMM.NAME", name)
    checkpointer.load_initial_weights(f"hf://timm/{name}")
    backbone, image = checkpointer.model.backbone.eval(), torch.randn(1, 3, 224, 224)
    with torch.no_grad():
        expected = timm.create_model(name, pretrained=True).eval().forward_intermediates(image, intermediates_only=True)
        # Not res5: at 224 pixels timm's Swin has a single, unshifted window at that stage.
        torch.testing.assert_close(backbone(image)["res4"], expected[-2], atol=1e-3, rtol=1e-4)
        assert backbone(torch.randn(1, 3, 75, 301))["res5"].shape[2:] == (3, 10)
    with pytest.raises(UserError, match="no detector weights"):
        checkpointer.load(f"hf://timm/{name}")


def test_load_rejects_incomplete_backbone(checkpoint_path):
    torch.save(load_file(hf_hub_download("timm/resnet18.tv_in1k", "model.safetensors")), checkpoint_path)
    with pytest.raises(UserError, match="missing: backbone"):
        build_checkpointer("dino_r50").load_initial_weights(checkpoint_path)


def test_resnet_101_loads_torchvision_weights(checkpoint_path):
    from torchvision.models import resnet101

    torchvision_state = resnet101().state_dict()
    torch.save(torchvision_state, checkpoint_path)
    checkpointer = build_checkpointer("detr_r50", "MODEL.RESNETS.DEPTH", 101)
    checkpointer.load_initial_weights(checkpoint_path)
    assert torch.equal(checkpointer.model.backbone.res4[22].conv2.weight, torchvision_state["layer3.22.conv2.weight"])
