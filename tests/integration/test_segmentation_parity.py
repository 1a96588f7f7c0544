"""The official mask models' outputs, post-processing, losses and gradients. See reference/parity/segmentation.md."""

import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import segmentation_cases as cases
import torch
from detectron2.modeling import build_model
from detectron2.structures import BitMasks, Boxes, Instances
from numpy.testing import assert_allclose

from detr2proj import DetrCheckpointer, load_config
from detr2proj.core.boxes import convert_to_corners
from detr2proj.core.masks import sampling
from detr2proj.core.postprocess import MaskInputs, select_detections
from detr2proj.core.structures import Output, Predictions
from tests.support.models import build_detr_opts
from tests.support.parity import compute_gradient_norms_by_official_key

TOLERANCES = {"boxes": 2e-5, "logits": 5e-4, "masks": 5e-4, "maps": 1e-5, "memory": 1e-4, "embedding": 1e-4}


class Case(NamedTuple):
    name: str
    expected: dict
    seed: int
    official_state: dict
    model: torch.nn.Module


class StoredMaskDecoder(NamedTuple):
    """`hidden` holds each query's index."""

    logits: torch.Tensor

    def compute_logits(self, hidden, boxes):
        return self.logits[:, hidden[0, :, 0]]


@pytest.fixture(scope="module", params=list(cases.CLASS_CHANNELS))
def case(request, tmp_path_factory):
    expected = dict(np.load(Path(cases.__file__).with_name(f"{request.param}.npz")))
    official_state = cases.create_checkpoint(request.param, seed := int(expected["seed"]))
    torch.save({"model": official_state}, path := tmp_path_factory.mktemp("official") / "official.pth")
    settings = {"QUERIES.NUM": 40, "DROPOUT": 0, "DENOISING.LABEL_NOISE": 0, "DENOISING.BOX_NOISE": 0}
    if "dino" in request.param:
        settings["DENOISING.NUM"] = cases.DENOISING_QUERY_COUNT
    cfg = load_config(request.param, ["MODEL.DEVICE", "cpu", *build_detr_opts(settings)])
    DetrCheckpointer(model := build_model(cfg), cfg).load(path)
    path.unlink()
    return Case(request.param, expected, seed, official_state, model)


def create_records(case, sizes_name, output_sizes_name):
    images = cases.create_images(case.expected[sizes_name].tolist(), case.seed)
    return [
        {"image": torch.from_numpy(image).permute(2, 0, 1), "height": height, "width": width}
        for image, (height, width) in zip(images, case.expected[output_sizes_name].tolist(), strict=True)
    ]


@torch.no_grad()
def test_outputs_match_official_implementation(case):
    features, images = [], [record["image"] for record in create_records(case, "sizes", "output_sizes")]
    with case.model.transformer.encoder.register_forward_hook(lambda *arguments: features.append(arguments[2])):
        output = case.model.eval().run_on_images(images)
    last, decoder = output.layers[-1], output.layers[-1].mask_decoder
    actual = {"memory": features[0].tokens[:, ::7, ::16]}
    if output.proposals is None:
        actual["attention_maps"] = decoder.compute_attention_maps(last.hidden[:, :8])
    else:
        proposals = output.proposals.predictions
        actual["pixel_embedding"] = decoder.pixels[:, ::16, ::5, ::5]
        actual["proposal_logits"], actual["proposal_boxes"] = proposals.logits[..., :4], proposals.boxes
        actual["proposal_masks"] = decoder.compute_logits(proposals.hidden, proposals.boxes)[..., ::15, ::15]
    layers = Predictions.stack_layers(output.layers)
    actual |= {"layer_logits": layers.logits[..., :4], "layer_boxes": layers.boxes}
    actual |= {"logits": last.logits, "boxes": last.boxes}
    actual["masks"] = decoder.compute_logits(last.hidden, last.boxes)[..., ::5, ::5]
    for name, values in actual.items():
        assert_allclose(values, case.expected[name], 0, TOLERANCES[name.rpartition("_")[2]], err_msg=name)


def assert_instances_match(instances, channels, expected, prefix):
    instances = instances[instances.scores > 0]
    assert len(instances) == len(expected[f"{prefix}_scores"])
    assert (instances.scores.diff() <= 0).all()
    columns = (expected[f"{prefix}_{name}"] for name in ("labels", "boxes", "scores", "areas"))
    for rank, (label, box, score, area) in enumerate(zip(*columns, strict=True)):
        distances = (instances.pred_boxes.tensor - torch.from_numpy(box)).abs().amax(1)
        distances[channels[instances.pred_classes] != int(label)] = torch.inf
        mask = instances.pred_masks[index := distances.argmin()].numpy()
        assert distances[index] <= 0.01 and abs(instances.scores[index] - score) <= 1e-3 and abs(mask.sum() - area) <= 5
        if rank < 5:
            assert (np.unpackbits(expected[f"{prefix}_masks"][rank], axis=-1, count=mask.shape[1]) != mask).sum() <= 5


def assert_post_processing_matches(case, predictions, records, prefixes):
    model, expected, channels = case.model, case.expected, case.model.class_channels
    outputs = model.task.build_outputs(model.select_detections(Output([predictions], ())), records)
    for output, prefix in zip(outputs, prefixes, strict=True):
        if f"{prefix}_panoptic" in expected:
            ids, segments = output["panoptic_seg"]
            rows = [[row["id"], channels[row["category_id"]], row["isthing"], row["area"]] for row in segments]
            assert np.array_equal(np.array(rows)[:, :3], expected[f"{prefix}_segments"][:, :3])
            assert_allclose(np.array(rows)[:, 3], expected[f"{prefix}_segments"][:, 3], 0, 0.003 * ids.numel())
            assert (ids.numpy() != expected[f"{prefix}_panoptic"]).mean() <= 0.003
    if model.criterion.class_loss.has_background:  # DETR's instances also list stuff and the unused channels
        probabilities = model.criterion.class_loss.probabilities(predictions.logits)
        inputs = MaskInputs(probabilities, predictions.hidden, predictions.boxes, predictions.mask_decoder)
        detections = select_detections(probabilities, predictions.boxes, 100, True)._replace(mask_inputs=inputs)
        channels = torch.arange(probabilities.shape[-1])
        outputs = replace(model.task, is_stuff=(False,) * len(channels), merge=None).build_outputs(detections, records)
    for output, prefix in zip(outputs, prefixes, strict=True):
        assert_instances_match(output["instances"], channels, expected, prefix)


@torch.no_grad()
def test_post_processed_outputs_match_official_implementation(case):
    records = create_records(case, "sizes", "output_sizes")
    output = case.model.eval().run_on_images([record["image"] for record in records])
    assert_post_processing_matches(case, output.layers[-1], records, ["image0", "image1"])


def test_post_processing_matches_official_implementation(case):
    values = cases.create_predictions(case.name, case.expected["mask_size"].tolist(), case.seed)
    logits, boxes, masks = (values[name][None] for name in ("logits", "boxes", "masks"))
    predictions = Predictions(
        logits, boxes, hidden=torch.arange(40)[None, :, None], mask_decoder=StoredMaskDecoder(masks)
    )
    first, second = create_records(case, "sizes", "output_sizes")
    assert_post_processing_matches(case, predictions, [second | {"image": first["image"]}], ["synthetic"])


def test_losses_and_gradients_match_official_implementation(case, monkeypatch):
    monkeypatch.setattr(
        sampling, "draw_points", lambda n, count, _: cases.create_points(count, case.seed).expand(n, -1, -1)
    )
    model, expected = case.model.train(), case.expected
    records, sizes = create_records(case, "training_sizes", "training_sizes"), expected["training_sizes"].tolist()
    targets = cases.create_targets(case.name, sizes, expected["counts"].tolist(), case.seed)
    for record, target, size in zip(records, targets, sizes, strict=True):
        boxes = Boxes(convert_to_corners(target["boxes"]) * torch.tensor(size[::-1] * 2))
        classes = torch.searchsorted(model.class_channels, target["labels"])
        record["instances"] = Instances(size, gt_boxes=boxes, gt_classes=classes, gt_masks=BitMasks(target["masks"]))

    assignments, matcher = [], model.criterion.matcher
    monkeypatch.setattr(
        model.criterion, "matcher", lambda *inputs: assignments.append(matcher(*inputs)) or assignments[-1]
    )
    losses = {re.sub(r"(_\d+)_dn$", r"_dn\1", name): loss for name, loss in model(records).items()}
    matched_queries = torch.cat([each.query[each.valid].view(len(each.query), -1) for each in assignments])
    assert np.array_equal(matched_queries, expected["matched_queries"])
    assert set(losses) == set(expected["loss_names"])
    assert_allclose([losses[name].item() for name in expected["loss_names"]], expected["losses"], 1e-3, 1e-4)

    sum(losses.values()).backward()
    expected_norms = dict(zip(expected["grad_keys"].tolist(), expected["grad_norms"], strict=True))
    for keys, norm in compute_gradient_norms_by_official_key(model, case.official_state).items():
        (key,) = set(keys) & set(expected_norms)
        assert_allclose(norm, expected_norms.pop(key), rtol=0.01, atol=1e-4, err_msg=key)
    assert not expected_norms
