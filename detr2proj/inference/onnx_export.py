"""Exports a detector as one ONNX graph with a dynamic batch size. See docs/deploying.md."""

import json
import logging
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import onnx
import onnxruntime
import torch
from detectron2.config import CfgNode
from onnxscript import optimizer
from torch import Tensor, nn

from ..checkpoint.files import open_atomic_writer
from ..core.boxes import convert_to_corners
from ..core.layers import gather_rows
from ..core.masks.instances import compute_mask_scores
from ..core.structures import Batch
from ..errors import UserError
from ..modeling import DetrDetector
from ..modeling.backbones.vit import VisionTransformer
from ..modeling.validation import has_mask_head, uses_cameras
from ..outputs import rename_existing
from .predictor import Predictor

BACKBONE_PREFIX = "backbone/"  # of the names of the backbone's nodes
_MAX_FOLDED_ELEMENTS = 2**23
_SCORE_TOLERANCE, _PIXEL_TOLERANCE = 1e-3, 0.1
_MASK_TOLERANCE = 1e-3  # the maximum fraction of an image's pixels in which two matching masks may differ
_MAX_BYTES = 2 * 10**9  # protobuf's limit is 2**31
_MIN_MATCH_RATIO = 0.9  # rounding may swap two proposals of nearly equal score, which changes those two detections


class PaddedDetector(nn.Module):
    """Returns boxes in pixels, scores, classes and, for a model with a mask head, masks.

    `images` [B, 3, H, W] is RGB from 0 to 255, and `sizes` [B, 2] contains each unpadded (height, width).
    """

    def __init__(self, model: DetrDetector, bgr: bool) -> None:
        super().__init__()
        self.model, self.bgr = model, bgr

    def forward(self, images: Tensor, sizes: Tensor) -> tuple[Tensor, ...]:
        batch = canvas = Batch(images.flip(1) if self.bgr else images, sizes)
        box_scale = sizes
        if multiple := getattr(self.model.task, "canvas_multiple", 0):
            height, width = ((side + multiple - 1) // multiple * multiple for side in images.shape[2:])
            canvas = Batch(
                nn.functional.pad(batch.images, (0, width - images.shape[3], 0, height - images.shape[2])), sizes
            )
            box_scale = torch.stack([torch.scalar_tensor(side) for side in (height, width)])[None]
        detections = self.model.select_detections(self.model.compute_output(canvas))
        outputs = [convert_to_corners(detections.boxes) * box_scale.flip(1).repeat(1, 2)[:, None], *detections[1:3]]
        if (inputs := detections.mask_inputs) is None:
            return tuple(outputs)

        hidden = gather_rows(inputs.hidden, detections.queries)
        logits = inputs.decoder.compute_logits(hidden, detections.boxes)
        logits = nn.functional.interpolate(logits, canvas.images.shape[2:], mode="bilinear")
        logits = logits.narrow(2, 0, images.shape[2]).narrow(3, 0, images.shape[3])
        logits = logits.masked_fill(cast(Tensor, batch.padding)[:, None], -1)
        if not getattr(self.model.task, "rescore", False):
            return (*outputs, logits > 0)
        outputs[1] = outputs[1] * compute_mask_scores(logits)
        order = outputs[1].topk(outputs[1].shape[1]).indices
        rows = torch.arange(images.shape[0])[:, None]
        return tuple(tensor[rows, order] for tensor in (*outputs, logits > 0))


def generate_random_batch(sizes: Sequence[tuple[int, int]]) -> tuple[Tensor, Tensor]:
    """Returns smooth noise images and their sizes. The padding is noise too, which the graph must ignore."""
    height, width = map(max, zip(*sizes, strict=True))
    noise = 255 * torch.rand(len(sizes), 3, 12, 12, generator=torch.Generator().manual_seed(0))
    return nn.functional.interpolate(noise, (height, width), mode="bilinear"), torch.tensor(sizes)


@torch.no_grad()
def compute_match_ratio(predictor: Predictor, graph: bytes, sizes: Sequence[tuple[int, int]]) -> float:
    """Returns the fraction of PyTorch's detections that ONNX Runtime reproduces, minimised over the images."""
    images, size_tensor = generate_random_batch(sizes)
    session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
    onnx_outputs = map(torch.from_numpy, session.run(None, {"images": images.numpy(), "sizes": size_tensor.numpy()}))
    images = images.flip(1) if predictor.cfg.INPUT.FORMAT == "BGR" else images
    records = [{"image": image[:, :h, :w]} for image, (h, w) in zip(images, sizes, strict=True)]
    detections = predictor.model.select_detections(predictor.model.run_on_images([row["image"] for row in records]))
    torch_outputs = [output["instances"] for output in predictor.model.task.build_outputs(detections, records)]
    ratios = []
    for expected, boxes, scores, classes, *masks in zip(torch_outputs, *onnx_outputs, strict=True):
        is_match = (expected.pred_boxes.tensor[:, None] - boxes).abs().amax(-1) < _PIXEL_TOLERANCE
        is_match &= (expected.scores[:, None] - scores).abs() < _SCORE_TOLERANCE
        is_match &= expected.pred_classes[:, None] == classes
        for row, column in is_match.nonzero().tolist() if masks else ():
            height, width = expected.image_size
            differences = masks[0][column, :height, :width] != expected.pred_masks[row]
            is_match[row, column] = differences.float().mean() < _MASK_TOLERANCE
        tied_with_last = (expected.scores - scores[-1]).abs() < 1e-6  # top-k may select either one
        ratios.append(
            (is_match.any(1) | (tied_with_last & (tied_with_last.sum() < 3))).float().mean().nan_to_num(1).item()
        )
    return min(ratios)


def get_fixed_side(cfg: CfgNode) -> int:
    """Returns the side of the graph's square input, or 0 if its height and width are dynamic."""
    return cfg.INPUT.MIN_SIZE_TEST if cfg.INPUT.SQUARE else 0


@torch.no_grad()
def build_graph(predictor: Predictor) -> tuple[onnx.ModelProto, float]:
    """Returns the float32 graph and its match ratio. Raises `UserError` if it does not match PyTorch."""
    cfg, dynamic, side = predictor.cfg, torch.export.Dim.DYNAMIC, get_fixed_side(predictor.cfg)
    if uses_cameras(cfg):
        raise UserError("ONNX export does not support MODEL.DETR.TASK box3d.")
    if isinstance(predictor.model.backbone, VisionTransformer) and not side:
        raise UserError("ONNX export of a ViT backbone needs a fixed input size: add --opts INPUT.SQUARE True.")
    if (byte_count := sum(tensor.nbytes for tensor in predictor.model.state_dict().values())) > _MAX_BYTES:
        raise UserError(f"The weights are {byte_count / 1e9:.1f} GB, but one ONNX file holds at most 2 GB.")
    for name in ("torch.onnx", "torch.fx.experimental.symbolic_shapes", "onnxscript"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            PaddedDetector(predictor.model, bgr=cfg.INPUT.FORMAT == "BGR").eval(),
            generate_random_batch([(side, side)] * 2 if side else [(400, 530), (370, 450)]),
            input_names=["images", "sizes"],
            output_names=["boxes", "scores", "classes", *["masks"] * has_mask_head(cfg)],
            dynamic_shapes=(dict.fromkeys((0,) if side else (0, 2, 3), dynamic), {0: dynamic}),
            opset_version=18,
            dynamo=True,
            optimize=False,  # onnxscript 0.5 breaks the graph as it merges Clip nodes; runtimes optimise anyway
            verbose=False,
        )
    assert program is not None
    # Folds batch norms into kernels. ONNX Runtime would also warn about each constant that it cannot fold.
    optimizer.fold_constants(program.model, input_size_limit=_MAX_BYTES, output_size_limit=_MAX_FOLDED_ELEMENTS)
    optimizer.remove_unused_nodes(program.model)
    program.model.metadata_props.update(
        class_names=json.dumps(predictor.class_names),
        min_size=str(cfg.INPUT.MIN_SIZE_TEST),
        max_size=str(side or cfg.INPUT.MAX_SIZE_TEST),
        square=json.dumps(bool(side)),
        threshold=str(predictor.threshold),
        tile_size=str(cfg.INPUT.TILE_SIZE),
    )
    for index, node in enumerate(program.model.graph):
        is_backbone = "model.backbone" in node.metadata_props.get("pkg.torch.onnx.name_scopes", "")
        node.name = f"{BACKBONE_PREFIX if is_backbone else ''}{node.op_type}_{index}"
        node.metadata_props.clear()  # stack traces, with this machine's paths
    graph, sizes = program.model_proto, [(side, side)] * 3 if side else [(384, 288), (301, 250), (333, 277)]
    if (match_ratio := compute_match_ratio(predictor, graph.SerializeToString(), sizes)) < _MIN_MATCH_RATIO:
        raise UserError(
            f"ONNX Runtime reproduces only {match_ratio:.0%} of PyTorch's detections, but at least "
            f"{_MIN_MATCH_RATIO:.0%} is required, so no file was written."
        )
    return graph, match_ratio


def write_graph(graph: onnx.ModelProto, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    rename_existing(path, f"The earlier {path.name}")
    with open_atomic_writer(path) as file:
        file.write(graph.SerializeToString())
