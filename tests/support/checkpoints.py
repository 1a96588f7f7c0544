"""Saves small untrained models."""

from detectron2.modeling import build_model

from detr2proj import DetrCheckpointer
from tests.support.models import build_small_config

CLASS_NAMES = ["$5 & $\\6", "100%", 'é "x"', " 1", "%s"]


def save_untrained_model(config_name, output_directory):
    cfg = build_small_config(config_name)
    cfg.OUTPUT_DIR, cfg.MODEL.DETR.CLASS_NAMES, cfg.INPUT.MIN_SIZE_TEST = str(output_directory), CLASS_NAMES, 96
    DetrCheckpointer(build_model(cfg), cfg).save("model")
    return output_directory / "model.pth"
