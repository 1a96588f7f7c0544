import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image

from detr2proj import Predictor
from detr2proj.cli import main
from detr2proj.visualization.attention import capture_cross_attention, compute_sampling_points, panels
from detr2proj.visualization.competition import collect_rival_scores, draw_decays
from detr2proj.visualization.inspection import generate_figures
from tests.support.checkpoints import save_untrained_model
from tests.support.models import build_small_model, generate_images, perturb_parameters


def list_plotted_arrays(axes):
    return [image.get_array() for image in axes.images] + [points.get_offsets() for points in axes.collections]


@pytest.mark.parametrize(
    ("name", "extra_figures"),
    [
        ("detr_r50", []),
        ("conditional_detr_r50", []),
        ("anchor_detr_r50", ["patterns"]),
        ("ease_dino_r50", ["ease_decay"]),
    ],
)
def test_inspect_plots_model_outputs(name, extra_figures, shapes_dataset, tmp_path, monkeypatch):
    figures, save_figure = {}, Figure.savefig
    monkeypatch.setattr(
        Figure, "savefig", lambda figure, path: save_figure(figures.setdefault(path.stem, figure), path)
    )
    inputs = [
        shapes_dataset / "images",
        "--weights",
        checkpoint := save_untrained_model(name, tmp_path),
        "--output",
        tmp_path / "out",
    ]
    main(["inspect", *map(str, inputs), "--attention", "1", "--limit", "3"])
    assert {figure_path.stem for figure_path in (tmp_path / "out").iterdir()} - {"rivals"} == {
        "attention_train_0001",
        "queries",
        *extra_figures,
    }

    predictor = Predictor(checkpoint)
    images = [np.asarray(Image.open(shapes_dataset / f"images/train_000{number}.jpg")) for number in (1, 2, 3)]
    outputs, calls = zip(
        *(capture_cross_attention(predictor.model, [predictor.mapper.transform(pixels)[0]]) for pixels in images),
        strict=True,
    )
    boxes = torch.cat([output.layers[-1].boxes for output in outputs])
    for panel in figures["queries"].axes[:-1]:  # the last axes is the colour bar
        query = int(panel.get_title().removeprefix("query "))
        np.testing.assert_allclose(panel.collections[0].get_offsets(), boxes[:, query, :2], atol=1e-6)
    best_query = int(predictor.model.select_detections(outputs[0], one_label=True).queries[0, 0])
    with torch.no_grad():
        expected_panels = panels(calls[0].attention, calls[0], 0, best_query)
    for index, (_, draw_panel) in enumerate(expected_panels):
        draw_panel(expected_axes := Figure().add_subplot())
        background_image, *overlays = list_plotted_arrays(figures["attention_train_0001"].axes[index])
        assert np.array_equal(background_image, images[0]) and overlays
        np.testing.assert_allclose(overlays, list_plotted_arrays(expected_axes), atol=1e-6)


def test_inspect_draws_mask_model_on_its_padded_input(tmp_path):
    predictor = Predictor(save_untrained_model("mask_dino_r50_instance", tmp_path))
    figures = dict(generate_figures(predictor, [("a", np.zeros((96, 100, 3), np.uint8))], 0.3, 1))
    assert figures["attention_a"].axes[0].images[0].get_array().shape == (96, 128, 3) and "queries" in figures


def test_attention_capture_preserves_output_and_normalises_points_per_image():
    model, images = build_small_model("deformable_detr_r50").eval(), generate_images([(64, 200), (190, 70)])
    perturb_parameters(model.transformer)
    offsets = model.transformer.decoder.layers[-1].cross_attention.offsets
    offsets.weight.data.zero_()
    offsets.bias.data.copy_(torch.tensor([1.0, 0]).tile(len(offsets.bias) // 2))  # one cell to the right
    output, call = capture_cross_attention(model, images)
    with torch.no_grad():
        assert torch.equal(output.layers[-1].boxes, model.run_on_images(images).layers[-1].boxes)
    displacements = compute_sampling_points(call.attention, call)[0] - call.queries.reference[:, :, None, None, None]
    for image, cell_count in enumerate([25, 9]):  # the unpadded image widths at feature level 0
        torch.testing.assert_close(displacements[image, :, :, 0], torch.tensor([1 / cell_count, 0]).expand(12, 2, 4, 2))


def test_collect_rival_scores_selects_top_overlapping_query_below_threshold():
    scores = torch.tensor([[0.4, 0.2, 0.3, 0.9, 0.5], [0.8, 0.1, 0.05, 0.0, 0.7]])
    boxes = torch.tensor([[0.3, 0.3, 0.2, 0.2]] * 3 + [[0.8, 0.8, 0.1, 0.1], [0.1, 0.8, 0.1, 0.1]])
    assert torch.equal(collect_rival_scores(scores, boxes, threshold=0.5), scores.T[[0, 2]][None])


def test_decay_plot_shows_full_gate_range_and_initial_curves():
    ease = build_small_model("ease_dino_r50").transformer.decoder.plugin
    panel = draw_decays(ease).axes[-1]
    learned, initial = (sorted(line.get_ydata()[-1] for line in lines) for lines in (panel.lines[:2], panel.lines[2:]))
    assert panel.get_ylim() == (0, 1.02) and initial == pytest.approx(learned)
