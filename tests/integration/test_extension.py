"""Parts that are defined outside the package."""

import json
import re
import subprocess
import sys
from dataclasses import dataclass, replace

import pytest
import torch
from torch import nn

import detr2proj
from detr2proj.cli import main
from detr2proj.core.boxes import SigmoidBoxCoder
from detr2proj.core.structures import Assignment, Predictions
from detr2proj.modeling import ENCODER, HEADS, LOSS_TERM, MATCHER, NECK, TASK
from detr2proj.modeling.tasks.box import BoxTask
from tests.support.models import ROOT, SMALL_MODEL_OPTS, build_detr_opts, build_small_model, generate_records
from tests.support.runs import SMALL_IMAGE_OPTS, build_train_arguments, read_final_weights


class HeadingCoder(SigmoidBoxCoder):
    def compute_iou(self, first, second):
        return super().compute_iou(first[..., :4], second[..., :4])


class HeadingTask(BoxTask):
    """Boxes with a fifth value."""

    def collate_records(self, records, buckets):
        batch = super().collate_records(records, buckets)
        if batch.targets is None:
            return batch
        return batch._replace(targets=batch.targets._replace(boxes=nn.functional.pad(batch.targets.boxes, (0, 1))))

    def build_outputs(self, detections, records):
        outputs = super().build_outputs(detections._replace(boxes=detections.boxes[..., :4]), records)
        for output, boxes in zip(outputs, detections.boxes, strict=True):
            output["instances"].pred_headings = boxes[:, 4]
        return outputs


class ScaledNeck(nn.Module):
    def __init__(self, cfg, input_shapes, needs):
        super().__init__()
        self.neck, self.scale = NECK.get("projection")(cfg, input_shapes, needs), nn.Parameter(torch.ones(()))

    def forward(self, maps, batch):
        return self.neck([self.scale * x for x in maps], batch)


class LinearEncoder(nn.Module):
    def __init__(self, cfg):
        super().__init__()
        self.linear = nn.Linear(cfg.MODEL.DETR.HIDDEN_DIM, cfg.MODEL.DETR.HIDDEN_DIM)

    def forward(self, features):
        return replace(features, tokens=self.linear(features.tokens))


@dataclass(frozen=True)
class AreaPredictions(Predictions):
    areas: torch.Tensor


class AreaHeads(nn.Module):
    def __init__(self, cfg, has_reference):
        super().__init__()
        self.box_coder = TASK.build(cfg).box_coder
        self.sizes = [cfg.MODEL.DETR.NUM_CLASSES, self.box_coder.code_size, 1]
        self.linear = nn.Linear(cfg.MODEL.DETR.HIDDEN_DIM, sum(self.sizes))

    def forward(self, layer, queries):
        logits, deltas, areas = self.linear(queries.content).split(self.sizes, -1)
        return AreaPredictions(logits, self.box_coder.apply_deltas(queries.reference, deltas), areas[..., 0]), queries


class AreaTerm(nn.Module):
    name = "area"

    def __init__(self, cfg, class_loss):
        super().__init__()
        self.offset = nn.Parameter(torch.zeros(()))

    def compute_cost(self, predictions, targets):
        return None

    def compute_loss(self, predictions, targets, assignment, normaliser):
        expected = assignment.gather_targets(targets.boxes[..., 2:4].prod(-1))
        errors = assignment.gather_queries(predictions.areas) + self.offset - expected
        return assignment.sum_pairs(errors.abs())[-1:] / normaliser  # the last layer only


@pytest.fixture
def part_registrar():
    """Registers a part under the name "custom" until the test ends."""
    registries = set()
    yield lambda registry, factory: (registries.add(registry), registry.named("custom")(factory))
    for registry in registries:
        del registry._obj_map["custom"]


def test_custom_task_neck_encoder_heads_and_loss_term_train(part_registrar, shapes_dataset, tmp_path):
    part_registrar(TASK, lambda cfg: HeadingTask(HeadingCoder(code_size=5)))
    for registry, factory in ((NECK, ScaledNeck), (ENCODER, LinearEncoder), (HEADS, AreaHeads), (LOSS_TERM, AreaTerm)):
        part_registrar(registry, factory)
    settings = dict.fromkeys(["TASK", "NECK", "ENCODER.NAME", "HEADS.NAME"], "custom")
    settings |= {"LOSS.TERMS": ["ce", "bbox", "custom"], "QUERIES.NAME": "anchor", "DENOISING.NUM": 0}
    opts = [
        *SMALL_MODEL_OPTS,
        *SMALL_IMAGE_OPTS,
        *build_detr_opts(settings),
        "MODEL.WEIGHTS",
        "",
        "MODEL.RESNETS.NORM",
        "GN",
    ]
    opts += ["SOLVER.MAX_ITER", 2, "SOLVER.CHECKPOINT_PERIOD", 1, "OUTPUT_DIR", tmp_path]
    result = detr2proj.train("ease_dino_tiny", train_data=shapes_dataset, opts=opts)

    first_weights, final_weights = torch.load(tmp_path / "model_0000000.pth")["model"], read_final_weights(tmp_path)
    trained_keys = [f"transformer.{key}" for key in ("neck.scale", "encoder.linear.bias", "decoder.heads.linear.bias")]
    assert all(
        not torch.equal(first_weights[key], final_weights[key])
        for key in (*trained_keys, "criterion.term_modules.area.offset")
    )
    logged_keys = json.loads((tmp_path / "metrics.json").read_text().splitlines()[0]).keys()
    assert {"loss_area", "loss_bbox", "loss_bbox_0"} <= logged_keys and not {"loss_area_0", "loss_giou"} & logged_keys
    assert result.metrics["bbox"]["AP"] >= 0
    instances = detr2proj.Predictor(result.checkpoint_path)(shapes_dataset / "images/val_0001.jpg", threshold=0)
    assert instances.pred_headings.shape == instances.scores.shape


def test_custom_matcher_replaces_hungarian_matching_and_can_be_registered_again(part_registrar):
    def match_by_index(predictions, targets, repeats):
        slots = torch.arange(targets.labels.shape[1]).expand_as(targets.labels)
        return Assignment(slots[None], slots, targets.valid[None])

    part_registrar(MATCHER, lambda cfg, terms: None)
    part_registrar(MATCHER, lambda cfg, terms: match_by_index)
    model, records, outputs = build_small_model("detr_r50", {"MATCHER.NAME": "custom"}), generate_records((1, 1)), []
    model.transformer.register_forward_hook(lambda module, inputs, output: outputs.append((inputs[1].targets, output)))
    losses = model(records)
    ((targets, output),) = outputs
    torch.testing.assert_close(
        losses["loss_bbox"], 5 * (output.layers[-1].boxes[:, :1] - targets.boxes).abs().sum() / 2
    )


def write_documented_files(directory):
    """Writes each code block of docs/extending.md whose first line is a comment with a file name."""
    blocks = re.findall(r"```(?:python|yaml)\n# (\S+)\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)
    for name, text in blocks:
        (directory / name).write_text(text)


def run_python(directory, *arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], cwd=directory, capture_output=True, text=True)


def test_documented_parts_train_and_predict_through_import_flag(shapes_dataset, tmp_path):
    write_documented_files(tmp_path)
    imports = ["--import", "gaussian", "--import", "grid_queries", "--import", tmp_path / "centre_loss.py"]
    arguments = build_train_arguments(shapes_dataset, "run", "--config-file", "my_model.yaml", "--num-gpus", 2)
    training = run_python(tmp_path, ROOT / "train_net.py", *arguments, *imports)
    assert training.returncode == 0, training.stderr
    assert {"transformer.decoder.layers.0.cross_attention.sharpness", "transformer.query_init.boxes"} <= set(
        read_final_weights(tmp_path / "run")
    )
    assert '"loss_centre_dn"' in (tmp_path / "run/metrics.json").read_text()

    arguments = ["predict", shapes_dataset / "images/val_0001.jpg", "--weights", tmp_path / "run/model_final.pth"]
    arguments += ["--output", tmp_path / "out"]
    with pytest.raises(SystemExit, match="LOSS.TERMS cannot be 'centre'.*--import MODULE"):
        main(list(map(str, arguments)))
    prediction = run_python(tmp_path, "-m", "detr2proj", *arguments, *imports)
    assert prediction.returncode == 0 and (tmp_path / "out/val_0001.json").exists(), prediction.stderr


@pytest.mark.parametrize(
    ("name", "message"),
    [("absent", "no such module"), ("absent.py", "does not exist"), ("json.py", "already imported")],
)
def test_import_flag_rejects_invalid_module(name, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "json.py").touch()
    with pytest.raises(SystemExit, match=message):
        main(["flops", "--config-file", "detr_r50", "--import", name])
