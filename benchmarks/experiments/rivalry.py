"""Measures the score margin ("lead") of the top query of each object, and the learned EASE gates."""

from pathlib import Path
from typing import Any

import torch
from detectron2.structures import Boxes, pairwise_iou
from torch import Tensor

from detr2proj import Predictor
from detr2proj.core.boxes import convert_to_corners
from detr2proj.core.ease import Ease
from detr2proj.data.catalog import DataSource

RELATIONS = {"self": torch.linspace(-1, 1, 21), "cross": torch.linspace(0, 1, 11)}
_MAX_IMAGE_COUNT = 60


def compute_leads(scores: Tensor, corners: Tensor, objects: Tensor) -> Tensor:
    """Returns, per object, the highest minus the second-highest score (or 0) of the queries with IoU > 0.5."""
    overlap_mask = pairwise_iou(Boxes(objects), Boxes(corners)) > 0.5
    top_score, second_score = (scores * overlap_mask)[overlap_mask.any(1)].topk(2).values.unbind(1)
    return top_score - second_score


@torch.no_grad()
def measure_query_competition(run_directory: Path) -> dict[str, Any]:
    """Returns the mean score margin per decoder layer, and the EASE gates [layers, heads, RELATIONS]."""
    predictor = Predictor(run_directory / "model_final.pth")
    model, cfg = predictor.model, predictor.cfg
    dataset = DataSource(cfg.DATASETS.TEST[0], cfg.INPUT.APPLY_EXIF).open_dataset("val", cfg.DATASETS.HOLD_OUT)
    leads_per_layer: list[list[Tensor]] = [[] for _ in model.transformer.decoder.layers]
    for index in range(min(len(dataset), _MAX_IMAGE_COUNT)):
        record = dataset[index]
        boxes = torch.tensor([item["bbox"] for item in record["annotations"] if not item["iscrowd"]]).view(-1, 4)
        objects = torch.cat([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], 1)
        size = torch.tensor([record["width"], record["height"]] * 2)
        for layer_leads, layer in zip(
            leads_per_layer, model.run_on_images([predictor.mapper(record)["image"]]).layers, strict=True
        ):
            scores = model.compute_probabilities(layer.logits[0]).amax(-1).cpu()
            layer_leads.append(compute_leads(scores, convert_to_corners(layer.boxes[0]).cpu() * size, objects))
    result: dict[str, Any] = {"leads": [torch.cat(layer_leads).mean().item() for layer_leads in leads_per_layer]}
    if isinstance(ease := model.transformer.decoder.plugin, Ease):
        decays_by_type = {"self": ease.self_decays, "cross": ease.cross_decays}
        result["gates"] = {
            gate_type: [decay(RELATIONS[gate_type][None].to(model.device))[0].tolist() for decay in decays]
            for gate_type, decays in decays_by_type.items()
            if decays
        }
    return result
