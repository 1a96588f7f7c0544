import os

import numpy as np
import torch
from detectron2.structures import Boxes, Instances
from matplotlib.backends.backend_agg import RendererAgg
from matplotlib.text import Text

from detr2proj.visualization import fonts
from detr2proj.visualization.detections import draw_detections


def test_cjk_labels_are_distinguishable():
    instances = Instances((99, 99), pred_boxes=Boxes(torch.tensor([[9.0, 9, 90, 90]])), pred_classes=torch.tensor([0]))
    first, second = (draw_detections(np.zeros((99, 99, 3), np.uint8), instances, [name]) for name in "猫犬")
    assert not np.array_equal(first, second)


def test_font_fallback_replaces_missing_glyph_with_code_point():
    fonts.apply_font_fallback(text := Text(text=os.fsdecode(b"caf\xe9 $1$")))
    assert text.get_text() == "cafU+DCE9  $1$" and not text.get_parse_math()


def test_label_text_is_drawn_literally(monkeypatch):
    drawn_texts, draw_text = [], RendererAgg.draw_text

    def record_text(renderer, context, x, y, text, *arguments, ismath=False, **options):
        drawn_texts.append((text, ismath))
        draw_text(renderer, context, x, y, text, *arguments, ismath=ismath, **options)

    monkeypatch.setattr(RendererAgg, "draw_text", record_text)
    pixels, boxes = np.zeros((90, 120, 3), np.uint8), Boxes(torch.tensor([[5.0, 5, 100, 80], [20, 30, 60, 70]]))
    instances = Instances(
        (90, 120), pred_boxes=boxes, scores=torch.tensor([0.9, 0.25]), pred_classes=torch.tensor([1, 0])
    )
    rendered_image = draw_detections(pixels, instances, ["$x^2$", r"$\nonsense{$ 5%"])
    assert drawn_texts == [(r"$\nonsense{$ 5% 90%", False), ("$x^2$ 25%", False)]
    assert rendered_image.shape == pixels.shape and rendered_image.any()
