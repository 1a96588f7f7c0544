"""Generates every inspection figure that the model's components support."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from matplotlib.figure import Figure

from ..core.boxes import convert_to_corners
from ..core.ease import Ease
from ..core.postprocess import Detections
from ..core.queries.anchor import AnchorQueries
from ..inference.predictor import Predictor
from .attention import capture_cross_attention, draw_attention
from .competition import collect_rival_scores, draw_decays, draw_rival_scores
from .queries import draw_pattern_sizes, draw_query_positions

_MAX_DETECTIONS = 4


def _describe_best_detections(
    detections: Detections, names: list[str], threshold: float
) -> list[tuple[str, int, list[float]]]:
    """Returns (caption, query, corners) for the first image's top detections.

    Detections below `threshold` are omitted, except the highest-scoring detection.
    """
    columns = detections._replace(boxes=convert_to_corners(detections.boxes))
    rows = list(zip(*(column[0, :_MAX_DETECTIONS].tolist() for column in columns[:4]), strict=True))
    return [
        (f"{names[label]} {score:.0%}, query {query}", query, corners)
        for rank, (corners, score, label, query) in enumerate(rows)
        if score >= threshold or rank == 0
    ]


def generate_figures(
    predictor: Predictor, images: Iterable[tuple[str, np.ndarray]], threshold: float, attention_images: int
) -> Iterator[tuple[str, Figure]]:
    """Yields (name, figure): attention for the first `attention_images` images, then statistics over all `images`."""
    model, boxes, pairs = predictor.model, [], []
    for image_index, (name, pixels) in enumerate(images):
        image = predictor.mapper.transform(pixels)[0]
        output, call = capture_cross_attention(model, [image])
        # The model's coordinates are fractions of its input, which the task may have padded.
        scales = np.divide(model.task.collate_records([{"image": image}], None).images.shape[2:], image.shape[1:])
        pixels = np.pad(
            pixels,
            [*((0, round(side * (scale - 1))) for side, scale in zip(pixels.shape, scales, strict=False)), (0, 0)],
        )
        if image_index < attention_images:
            detections = _describe_best_detections(
                model.select_detections(output, one_label=True), predictor.class_names, threshold
            )
            yield f"attention_{name}", draw_attention(call, 0, pixels, detections)
        scores = torch.cat([model.compute_probabilities(layer.logits).amax(-1) for layer in output.layers])
        pairs.append(collect_rival_scores(scores, output.layers[0].boxes[0], threshold).cpu())
        boxes.append(output.layers[-1].boxes[0].cpu())
    if not boxes:
        return

    min_query_count = min(map(len, boxes))  # a very small image has fewer proposals
    stacked_boxes, query_init = (
        torch.stack([image_boxes[:min_query_count] for image_boxes in boxes]),
        model.transformer.query_init,
    )
    with torch.no_grad():
        anchors = None if output.proposals else query_init(call.features, min_query_count)[0].reference
    yield "queries", draw_query_positions(stacked_boxes, None if anchors is None else anchors[0, :, :2].cpu())
    if isinstance(query_init, AnchorQueries):
        yield "patterns", draw_pattern_sizes(stacked_boxes, query_init.pattern_indices[:min_query_count].cpu())
    if len(rival_scores := torch.cat(pairs)):
        yield "rivals", draw_rival_scores(rival_scores)
    if isinstance(plugin := model.transformer.decoder.plugin, Ease) and list(plugin.parameters()):
        yield "ease_decay", draw_decays(plugin)
