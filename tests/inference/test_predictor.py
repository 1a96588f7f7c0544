import numpy as np
import pytest
import torch
from detectron2.config import get_cfg
from detectron2.engine import DefaultPredictor
from detectron2.utils.visualizer import Visualizer
from PIL import Image

from detr2proj import Predictor, UserError, add_detr_config


def test_predictor_output_is_independent_of_input_type_and_batch(untrained_checkpoint, shapes_dataset):
    predictor, path = Predictor(untrained_checkpoint), shapes_dataset / "images/val_0001.jpg"
    wide_image = np.zeros((40, 400, 3), np.uint8)
    *results, _ = predictor(
        [path, str(path), Image.open(path).convert("RGBA"), np.asarray(Image.open(path)), wide_image], 0
    )
    assert all(torch.equal(instances.pred_boxes.tensor, predictor(path, 0).pred_boxes.tensor) for instances in results)


def test_model_supports_detectron2_predictor_and_visualizer(trained_run, untrained_checkpoint, shapes_dataset):
    cfg = get_cfg()
    add_detr_config(cfg)
    cfg.merge_from_file(str(trained_run / "config.yaml"))
    cfg.MODEL.WEIGHTS = str(trained_run / "model_final.pth")
    predictor, pixels = DefaultPredictor(cfg), np.asarray(Image.open(shapes_dataset / "images/val_0001.jpg"))
    instances = predictor(pixels[..., ::-1])["instances"]
    torch.testing.assert_close(instances.scores, Predictor(cfg.MODEL.WEIGHTS)(pixels, 0).scores)
    visualization = Visualizer(pixels, predictor.metadata).draw_instance_predictions(instances[:1])
    assert visualization.ax.texts[0].get_text().split()[0] == cfg.MODEL.DETR.CLASS_NAMES[instances.pred_classes[0]]

    cfg.MODEL.DETR.NUM_CLASSES, cfg.MODEL.DETR.CLASS_NAMES = 7, []
    with pytest.raises(UserError, match="does not match this model.*classes"):
        DefaultPredictor(cfg)
