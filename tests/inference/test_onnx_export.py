import copy
import json
import re

import onnx
import pytest
import torch
from detectron2.modeling import build_model

from detr2proj import DetrCheckpointer, Predictor
from detr2proj.cli import main
from detr2proj.inference import onnx_export
from detr2proj.inference.onnx_precision import OnnxDetector
from tests.support.datasets import open_dataset
from tests.support.models import MASK_CONFIGS, REALTIME_CONFIGS, ROOT, build_small_config, perturb_parameters

CLASS_NAMES = ["a", "é", "c", "d", "e"]


def export_model(name, output_directory, settings=None):
    cfg = build_small_config(name, {"DECODER.NUM_LAYERS": 2, "CLASS_NAMES": CLASS_NAMES} | (settings or {}))
    cfg.INPUT.MIN_SIZE_TEST = 96
    cfg.OUTPUT_DIR = str(output_directory)
    model = build_model(cfg)
    perturb_parameters(model.transformer)
    DetrCheckpointer(model, cfg).save("model")
    main(["export", "--weights", str(output_directory / "model.pth"), "--output", str(output_directory / "model.onnx")])
    return Predictor(output_directory / "model.pth"), (output_directory / "model.onnx").read_bytes()


@pytest.mark.parametrize(
    "name",
    [
        "detr_r50",
        "conditional_detr_r50",
        "anchor_detr_r50",
        "deformable_detr_r50",
        "ease_h_detr_r50",
        "ease_dino_r50",
        *MASK_CONFIGS,
    ],
)
def test_exported_model_accepts_dynamic_batch_and_image_sizes(name, tmp_path, capfd):
    predictor, graph = export_model(name, tmp_path)
    for sizes in ([(256, 320)], [(97, 401), (333, 120), (200, 201)], [(64, 64)] * 5):
        assert onnx_export.compute_match_ratio(predictor, graph, sizes) == 1
    metadata = {entry.key: entry.value for entry in onnx.load_from_string(graph).metadata_props}
    assert json.loads(metadata["class_names"]) == CLASS_NAMES and metadata["max_size"] == str(
        predictor.cfg.INPUT.MAX_SIZE_TEST
    )
    assert str(ROOT).encode() not in graph
    assert "W:onnxruntime" not in capfd.readouterr().err


def test_export_writes_no_file_on_output_mismatch(tmp_path, monkeypatch):
    forward = onnx_export.PaddedDetector.forward
    monkeypatch.setattr(
        onnx_export.PaddedDetector, "forward", lambda self, images, sizes: forward(self, 255 - images, sizes)
    )
    with pytest.raises(SystemExit, match="reproduces only"):
        export_model("detr_r50", tmp_path)
    assert not (tmp_path / "model.onnx").exists()


def test_export_backs_up_existing_file_and_rejects_oversized_model(tmp_path, monkeypatch):
    (tmp_path / "model.onnx").write_bytes(b"deployed")
    export_model("detr_r50", tmp_path)
    assert [path.read_bytes() for path in tmp_path.glob("model_until_*.onnx")] == [b"deployed"]
    monkeypatch.setattr(onnx_export, "_MAX_BYTES", 1000)
    with pytest.raises(SystemExit, match="holds at most 2 GB"):
        export_model("detr_r50", tmp_path)


@pytest.mark.parametrize("name", REALTIME_CONFIGS)
def test_square_model_exports_with_a_fixed_side(name, tmp_path):
    predictor, graph = export_model(name, tmp_path, {"DECODER.PLUGIN": "ease", "ENCODER.NUM_LAYERS": 0})
    assert onnx_export.compute_match_ratio(predictor, graph, [(96, 96)]) == 1


def test_reduced_precisions_stay_close_and_report_their_ap(trained_run, shapes_dataset, tmp_path, capsys, monkeypatch):
    weights, graph = (
        trained_run / "model_final.pth",
        onnx_export.build_graph(Predictor(trained_run / "model_final.pth")),
    )
    monkeypatch.setattr(onnx_export, "build_graph", lambda _: copy.deepcopy(graph))
    predictor, scores, sizes = Predictor(weights), {}, {}
    record = predictor.mapper(open_dataset(str(shapes_dataset / "val.json"))[0])
    for precision in ("float32", "float16", "int8"):
        main(
            [
                "export",
                "--weights",
                str(weights),
                "--output",
                str(path := tmp_path / f"{precision}.onnx"),
                "--precision",
                precision,
            ]
        )
        scores[precision] = OnnxDetector(onnx.load(path), predictor)([record])[0]["instances"].scores
        sizes[precision] = path.stat().st_size
    assert len(re.findall(r"bbox AP: [\d.]+ in float32, [\d.]+ in \w+ \([+-]", capsys.readouterr().out)) == 2
    assert sizes["float16"] < 0.55 * sizes["float32"] and sizes["int8"] < 0.35 * sizes["float32"]
    torch.testing.assert_close(scores["float16"], scores["float32"], rtol=0.02, atol=0)
    torch.testing.assert_close(scores["int8"].mean(), scores["float32"].mean(), rtol=0.1, atol=0)
