"""The names that the user docs show, or that checkpoints store."""

import inspect
import pkgutil
import re

import pytest

from detr2proj import load_config, modeling
from detr2proj.cli import main

PARAMETERS = {
    ":Predictor": "weights config opts",
    ":Predictor.__call__": "self image threshold one_label nms tile_size classes cameras",
    ":Predictor.predict": "self image threshold one_label nms tile_size classes cameras",
    ":DetrCheckpointer": "model cfg",
    ":DetrCheckpointer.load": "self path",
    ":add_detr_config": "cfg",
    ":load_config": "source opts",
    ":train": "config train_data val_data opts resume num_gpus",
    ":evaluate": "config weights val_data opts num_gpus",
    ":RunResult": "metrics output_directory checkpoint_path",
    ".data.multi_view.geometry:compose_camera_matrix": "intrinsics camera_to_lidar",
    ".data.multi_view.synthetic:write_scenes": "root train_count val_count",
    ".visualization.scenes:draw_scene": "views lidar_to_image boxes labels class_names",
    ".data:AUGMENTATION.named": "name",
    ".cli:main": "argv",
    ".cli:train": "argv",
    ".core.attention.functional:split_heads": "x heads",
    ".core.attention.functional:merge_heads": "x gate",
    ".core.structures:Features": "tokens position padding shapes extents valid_ratios centres axes",
    ".core.structures:Queries": "content embedding reference live_reference groups blocked",
    ".core.structures:QueryPosition": "embedding spatial",
    ".core.structures:Proposals": "name predictions class_agnostic",
    ".core.structures:Predictions": "logits boxes",
    ".core.structures:Modulation": "self_gate cross_gate",
    ".core.structures:PairGate": "count rows renormalise",
    ".core.structures:QueryGroup": "name span",
    ".core.structures:Assignment.gather_queries": "self values",
    ".core.structures:Assignment.gather_targets": "self values",
    ".core.structures:Assignment.sum_pairs": "self values",
    ".core.losses.class_losses:ClassLoss.probabilities": "self logits",
    ".core.losses.class_losses:ClassLoss.cost": "self probability",
    ".visualization.attention:panels": "attention call image query",
    ".engine.hooks:MovingAverage": "model decay",
}
PART_NAMES = {
    "TASK": "box instance panoptic box3d",
    "MASK_HEAD": "none attention_fpn dot_product",
    "NECK": "projection hybrid light_hybrid projector pyramid camera",
    "ENCODER": "transformer",
    "HEADS": "mlp unified distribution class_tower",
    "QUERY_INIT": "learned learned_point anchor proposal unified replicated anchor3d",
    "QUERY_POSITION": "fixed box coordinates clamped_coordinates",
    "ENCODER_ATTENTION": "dense deformable rcda",
    "SELF_ATTENTION": "dense conditional",
    "CROSS_ATTENTION": "dense conditional deformable unprojected_deformable rcda local",
    "DECODER_PLUGIN": "none ease",
    "CLASS_LOSS": "softmax focal position_supervised varifocal matchability_aware iou_aware",
    "LOSS_TERM": "ce bbox giou dense_mask point_mask region_mask bins distillation box3d",
    "MATCHER": "hungarian",
}
FLAGS = {
    "train": "config-file train-data val-data eval-only resume num-gpus num-machines machine-rank dist-url"
    " tile-size class-map",
    "compare": "output",
    "predict": "weights config-file opts output threshold nms all-labels classes tile-size format",
    "inspect": "weights config-file opts output threshold attention limit",
    "export": "weights config-file opts output precision val-data calibration-data",
    "share": "weights output",
    "check-data": "output ignore-exif",
    "flops": "config-file size",
    "demo": "data task",
    "install-detectron2": "",
}


@pytest.mark.parametrize(("name", "parameters"), PARAMETERS.items())
def test_signature_starts_with_documented_parameters(name, parameters):
    expected = parameters.split()
    assert list(inspect.signature(pkgutil.resolve_name(f"detr2proj{name}")).parameters)[: len(expected)] == expected


@pytest.mark.parametrize("name", ["UserError", "TrainingInterrupted"])
def test_exception_is_exported(name):
    assert issubclass(pkgutil.resolve_name(f"detr2proj:{name}"), Exception)


@pytest.mark.parametrize(("registry_name", "names"), PART_NAMES.items())
def test_registry_contains_documented_parts(registry_name, names):
    assert set(names.split()) <= dict(getattr(modeling, registry_name)).keys()


@pytest.mark.parametrize(("command", "flags"), FLAGS.items())
def test_command_has_documented_flags(command, flags, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert {"import", *flags.split()} <= set(re.findall(r"--([\w-]+)", capsys.readouterr().out))


def test_config_has_every_key_of_format_1(request):
    cfg = load_config(request.config.rootpath / "tests/fixtures/format_1/config.yaml")
    assert cfg.MODEL.META_ARCHITECTURE == "DetrDetector"
