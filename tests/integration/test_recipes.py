"""Settings that follow the data or the weights, validation during short runs, and the stored threshold."""

import json
import shutil

import pytest
import torch

from detr2proj import Predictor, load_config
from detr2proj.checkpoint import read_weights
from detr2proj.cli import main, train
from detr2proj.engine import trainer
from detr2proj.engine.evaluation.runner import Evaluation
from detr2proj.engine.run_spec import resolve_run
from detr2proj.engine.solver import build_optimizer
from tests.support.models import build_small_config, build_small_model
from tests.support.runs import build_train_arguments, read_final_weights
from tests.support.transformers_models import build_reference_model


def resolve_config(name, data, *opts):
    datasets = ["DATASETS.TRAIN", (str(data / "train.json"),), "DATASETS.TEST", (str(data / "val.json"),)]
    return resolve_run(load_config(name, [*datasets, "MODEL.WEIGHTS", "", *opts]), training=True).cfg


def test_size_and_schedule_follow_the_data(shapes_dataset):
    cfg = resolve_config("finetune_cpu", shapes_dataset)
    assert (cfg.INPUT.MIN_SIZE_TEST, cfg.SOLVER.MAX_ITER, cfg.TEST.EVAL_PERIOD) == (256, 600, 200)
    larger = resolve_config(
        "finetune_cpu", shapes_dataset, "INPUT.AUTO_SIZE.OBJECT_SIZE", 500, "SOLVER.MAX_MEGAPIXELS", 100
    )
    assert larger.INPUT.MIN_SIZE_TEST == 384 and larger.INPUT.MIN_SIZE_TRAIN == (320, 384, 448)
    assert pytest.approx(100e6 / (2 * 384 * 512), abs=1) == larger.SOLVER.MAX_ITER
    assert resolve_run(larger, training=True).cfg == larger
    explicit = resolve_config(
        "finetune_cpu", shapes_dataset, "INPUT.MIN_SIZE_TEST", 32, "TEST.EVAL_PERIOD", 7, "SOLVER.EPOCHS", 1000
    )
    assert (explicit.INPUT.MIN_SIZE_TEST, explicit.TEST.EVAL_PERIOD, explicit.SOLVER.MAX_ITER) == (32, 7, 3500)


@pytest.mark.parametrize(("name", "plugin"), [("rtdetr_v2", "none"), ("dfine", "ease"), ("rf_detr", "ease")])
def test_finetune_gpu_adopts_the_architecture_and_resumes_exactly(name, plugin, shapes_dataset, tmp_path):
    build_reference_model(name).save_pretrained(tmp_path / "weights")
    (tmp_path / "weights/preprocessor_config.json").write_text('{"size": {"height": 64, "width": 64}}')
    arguments = [
        "--config-file",
        "finetune_gpu",
        "--train-data",
        shapes_dataset,
        "--resume",
        "MODEL.WEIGHTS",
        tmp_path / "weights",
    ]
    arguments += [
        "MODEL.DEVICE",
        "cpu",
        "MODEL.DETR.DECODER.PLUGIN",
        plugin,
        "DATALOADER.NUM_WORKERS",
        0,
        "SOLVER.MAX_ITER",
        2,
    ]
    arguments += [
        "SOLVER.IMS_PER_BATCH",
        2,
        "SOLVER.CHECKPOINT_PERIOD",
        1,
        "INPUT.AUGMENTATIONS",
        "['mosaic']",
        "OUTPUT_DIR",
    ]
    train([*map(str, arguments), str(tmp_path / "whole")])
    (tmp_path / "resumed").mkdir()
    shutil.copy(tmp_path / "whole/model_0000000.pth", tmp_path / "resumed")
    train([*map(str, arguments), str(tmp_path / "resumed")])
    weights, pretrained = read_final_weights(tmp_path / "whole"), read_weights(str(tmp_path / "weights")).state
    torch.testing.assert_close(read_final_weights(tmp_path / "resumed"), weights, rtol=0, atol=0)
    assert not load_config(tmp_path / "whole/config.yaml").MODEL.ARCHITECTURE_FROM_WEIGHTS
    assert Predictor(tmp_path / "weights", "finetune_gpu", ["MODEL.DEVICE", "cpu"]).class_names == list("abcde")
    key = "transformer.decoder.layers.1.feed_forward.expand.weight"
    assert 0 < (weights[key] - pretrained[key]).abs().max() < 1e-3
    cfg = Predictor(tmp_path / "whole/model_final.pth").cfg
    assert (64, plugin, 96) == (cfg.MODEL.DETR.HIDDEN_DIM, cfg.MODEL.DETR.DECODER.PLUGIN, cfg.INPUT.MIN_SIZE_TEST)


def test_vit_learning_rates_decay_by_layer():
    model = build_small_model("rf_detr_n", {"QUERIES.NUM_REPLICAS": 1})
    groups = build_optimizer(build_small_config("rf_detr_n"), model).param_groups
    rates = {parameter: group["lr"] for group in groups for parameter in group["params"]}
    parameters = [model.backbone.positions, *(block.attention_scale for block in model.backbone.blocks)]
    assert [rates[p] for p in parameters] == pytest.approx(
        [1.5e-4 * 0.7**2 * 0.8 ** (14 - i) for i in range(13)], rel=0.01
    )


@pytest.fixture
def mock_scores(monkeypatch):
    """Returns a function that makes evaluations give the listed scores, each with a threshold of score / 100."""

    def set_scores(*scores):
        evaluations = (Evaluation({"bbox": {"AP": score}}, score, score / 100) for score in scores)
        monkeypatch.setattr(trainer, "evaluate_model", lambda *_: next(evaluations))

    return set_scores


def test_best_of_raw_and_averaged_weights_is_kept_with_its_threshold(shapes_dataset, tmp_path, mock_scores):
    mock_scores(10, 20, 40, 30)  # raw, then averaged
    train(build_train_arguments(shapes_dataset, tmp_path, "SOLVER.EMA.ENABLED", True, "TEST.EVAL_PERIOD", 1))
    best, final = (read_weights(str(tmp_path / f"model_{name}.pth")).contents for name in ("best", "final"))
    torch.testing.assert_close(
        best["model"], final["trainer"]["hooks"]["MovingAverage"], rtol=0, atol=0, check_stride=False
    )
    assert (best["score"], best["threshold"], final["threshold"]) == (40, 0.4, 0.3)

    main(["share", "--weights", str(tmp_path / "model_final.pth"), "--output", str(shared := tmp_path / "shared.pth")])
    assert set(read_weights(str(shared)).contents) == {"format_version", "model", "config", "class_names", "threshold"}
    assert str(tmp_path.parent).encode() not in shared.read_bytes()
    predictor, image = Predictor(shared), shapes_dataset / "images/val_0001.jpg"
    scores = Predictor(tmp_path / "model_final.pth")(image, threshold=0).scores
    assert predictor.threshold == 0.3 and torch.equal(predictor(image, threshold=0).scores, scores)
    predictor.threshold = scores[4].item()
    assert len(predictor(image)) == 5


def test_training_stops_early_also_when_resumed(shapes_dataset, tmp_path, mock_scores):
    arguments = build_train_arguments(
        shapes_dataset, tmp_path, "--resume", "TEST.EVAL_PERIOD", 1, "TEST.EARLY_STOP_COUNT", 2, steps=9
    )
    for scores in ([10, 30, 20, 30], [30]):
        mock_scores(*scores)
        train(arguments)
        assert [
            read_weights(str(tmp_path / f"model_{name}.pth")).contents["iteration"] for name in ("best", "final")
        ] == [1, 3]


def test_tiled_run_evaluates_and_predicts_in_tiles(shapes_dataset, tmp_path):
    train(build_train_arguments(shapes_dataset, tmp_path, "--tile-size", 70, "TEST.DETECTIONS_PER_IMAGE", 20, steps=1))
    rows = [
        row
        for row in json.loads((tmp_path / "inference/coco_instances_results.json").read_text())
        if row["image_id"] == 1
    ]
    predictor, image = Predictor(tmp_path / "model_final.pth"), shapes_dataset / "images/val_0001.jpg"
    scores = predictor(image, threshold=0).scores
    assert len(scores) > len(predictor(image, threshold=0, tile_size=0)) == len(rows) == 20
    assert scores[:20].tolist() == pytest.approx([row["score"] for row in rows], abs=1e-6)
