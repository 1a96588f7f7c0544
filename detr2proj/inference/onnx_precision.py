"""Converts an exported graph to float16 or INT8, and scores a graph on validation data.

Positions, boxes and scores stay float32.
"""

import logging
import tempfile
from collections.abc import Iterator, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from detectron2.structures import Boxes, Instances
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization
from onnxscript import optimizer
from torch import Tensor, nn

from ..data.dataset import DetectionDataset
from ..engine.evaluation.runner import run_evaluators
from ..engine.tiling import TiledDetector, list_tiles
from .onnx_export import BACKBONE_PREFIX
from .predictor import Predictor

_CALIBRATION_IMAGE_COUNT = 24
_ELEMENTWISE_OPERATORS = ("Add", "Relu", "MaxPool")
_MAX_WEIGHT_LEVEL = 64  # of ONNX Runtime's symmetric 7-bit weights
_MIN_MATRIX_SIDE = 64  # smaller weights, such as the last layer of a box head, save no time and need precision


def _build_inputs(image: Tensor, is_bgr: bool) -> dict[str, np.ndarray]:
    images = (image.flip(0) if is_bgr else image)[None].float().contiguous()
    return {"images": images.numpy(), "sizes": np.array([image.shape[1:]])}


def _list_large_matmuls(graph: onnx.ModelProto) -> list[str]:
    """Returns the names of the matrix products that have a large constant weight."""
    weights = {tensor.name for tensor in graph.graph.initializer if min(tensor.dims, default=0) >= _MIN_MATRIX_SIDE}
    return [node.name for node in graph.graph.node if node.op_type == "MatMul" and node.input[1] in weights]


def convert_to_float16(graph: onnx.ModelProto) -> onnx.ModelProto:
    """Returns a copy in which convolutions, large products and the elementwise nodes between them use float16."""
    converted, products, half_names = deepcopy(graph), set(_list_large_matmuls(graph)), set[str]()
    weights, nodes = {tensor.name: tensor for tensor in graph.graph.initializer}, []
    for node in deepcopy(graph.graph.node):
        nodes.append(node)
        has_float16_inputs = (
            node.name.startswith(BACKBONE_PREFIX)
            and node.op_type in _ELEMENTWISE_OPERATORS
            and half_names.issuperset(node.input)
        )
        if not (node.op_type == "Conv" or node.name in products or has_float16_inputs):
            continue
        for name in [name for name in node.input if name and name not in half_names]:
            if name in weights:
                values = numpy_helper.to_array(weights[name]).astype(np.float16)
                converted.graph.initializer.append(numpy_helper.from_array(values, f"{name}/half"))
            else:
                nodes.insert(-1, helper.make_node("Cast", [name], [f"{name}/half"], to=TensorProto.FLOAT16))
        output = node.output[0]
        half_names.update([*node.input, output])
        node.input[:], node.output[0] = [name and f"{name}/half" for name in node.input], f"{output}/half"
        nodes.append(helper.make_node("Cast", [node.output[0]], [output], to=TensorProto.FLOAT))
    converted.graph.ClearField("node")
    converted.graph.node.extend(nodes)
    optimizer.remove_unused_nodes(converted)  # the float32 weights, and the casts that nothing reads
    return converted


def _create_session(graph: onnx.ModelProto) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    return onnxruntime.InferenceSession(graph.SerializeToString(), options, ["CPUExecutionProvider"])


def _generate_calibration_inputs(predictor: Predictor, dataset: DetectionDataset) -> Iterator[dict[str, np.ndarray]]:
    settings, rng = predictor.cfg.INPUT, np.random.default_rng(0)
    for index in rng.permutation(len(dataset))[:_CALIBRATION_IMAGE_COUNT]:
        pixels = predictor.read_pixels(dataset.files[index])
        if settings.TILE_SIZE:
            tiles = list_tiles(pixels.shape[0], pixels.shape[1], settings.TILE_SIZE)
            pixels = pixels[tiles[rng.integers(len(tiles))]]
        yield _build_inputs(predictor.mapper.transform(pixels)[0], settings.FORMAT == "BGR")


class _CalibrationReader(quantization.CalibrationDataReader):
    def __init__(self, inputs: Sequence[dict[str, np.ndarray]]) -> None:
        self.inputs = iter(inputs)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.inputs, None)


def _correct_biases(
    graph: onnx.ModelProto, nodes: Sequence[onnx.NodeProto], inputs: Sequence[dict[str, np.ndarray]]
) -> None:
    """Subtracts from each bias the mean output error that rounding its kernel will cause (Nagel et al., 2019)."""
    weights, statistics_graph = {tensor.name: tensor for tensor in graph.graph.initializer}, deepcopy(graph)
    nodes = [node for node in nodes if len(node.input) == 3 and weights.keys() >= set(node.input[1:])]
    statistics_graph.graph.ClearField("output")
    for node in nodes:
        statistics_graph.graph.node.append(
            helper.make_node("GlobalAveragePool", [node.input[0]], [f"{node.name}/mean"])
        )
        statistics_graph.graph.output.append(
            helper.make_tensor_value_info(f"{node.name}/mean", TensorProto.FLOAT, None)
        )
    optimizer.remove_unused_nodes(statistics_graph)
    session = _create_session(statistics_graph) if nodes else None
    for node, means in zip(
        nodes, zip(*(session.run(None, row) for row in inputs if session), strict=True), strict=True
    ):
        kernel, bias = (numpy_helper.to_array(weights[name]) for name in node.input[1:])
        steps = abs(kernel).max((1, 2, 3), keepdims=True).clip(1e-12) / _MAX_WEIGHT_LEVEL
        errors = ((kernel / steps).round() * steps - kernel).sum((2, 3))
        group_means = np.mean(means, 0).reshape(-1, kernel.shape[1])
        shifts = (errors * group_means.repeat(len(kernel) // len(group_means), 0)).sum(1)
        node.input[2] = f"{node.name}/bias"  # equal biases may share one initialiser
        graph.graph.initializer.append(numpy_helper.from_array(bias - shifts, node.input[2]))
    optimizer.remove_unused_nodes(graph)


def quantise_to_int8(graph: onnx.ModelProto, predictor: Predictor, dataset: DetectionDataset) -> onnx.ModelProto:
    """Quantises the backbone: convolutions with ranges calibrated on `dataset`, matrix products with dynamic ranges.

    The first convolution and the transformer stay float32, since quantising them costs too much accuracy.
    """
    graph, inputs = deepcopy(graph), list(_generate_calibration_inputs(predictor, dataset))
    nodes, operators = (
        [node for node in graph.graph.node if node.name.startswith(BACKBONE_PREFIX)],
        ["Conv", *_ELEMENTWISE_OPERATORS],
    )
    convolutions = [node for node in nodes if node.op_type == "Conv"][1:]
    static_names = [node.name for node in nodes[nodes.index(convolutions[0]) :]] if convolutions else []
    product_names = [name for name in _list_large_matmuls(graph) if name.startswith(BACKBONE_PREFIX)]
    _correct_biases(graph, convolutions, inputs)
    # Weights have 7 bits, because 8-bit products overflow on processors without VNNI.
    options: dict[str, Any] = dict(per_channel=True, reduce_range=True, weight_type=quantization.QuantType.QInt8)
    logging.disable(logging.WARNING)  # the quantiser logs advice through the root logger
    try:
        with tempfile.TemporaryDirectory() as directory:
            onnx.save(graph, path := Path(directory, "model.onnx"))
            if static_names:
                quantization.quantize_static(
                    path,
                    path,
                    _CalibrationReader(inputs),
                    op_types_to_quantize=operators,
                    nodes_to_quantize=static_names,
                    activation_type=quantization.QuantType.QUInt8,
                    extra_options={"CalibMovingAverage": True},  # each range is the mean of the images' ranges
                    **options,
                )
            if product_names:
                quantization.quantize_dynamic(path, path, ["MatMul"], nodes_to_quantize=product_names, **options)
            return onnx.load(path)
    finally:
        logging.disable(logging.NOTSET)


class OnnxDetector(nn.Module):
    """Runs a graph in ONNX Runtime, with the inputs and outputs of a Detectron2 model."""

    device = torch.device("cpu")

    def __init__(self, graph: onnx.ModelProto, predictor: Predictor) -> None:
        super().__init__()
        self.session = _create_session(graph)
        self.task, self.is_bgr = predictor.model.task, predictor.cfg.INPUT.FORMAT == "BGR"

    def forward(self, records: Sequence[dict[str, Any]]) -> list[dict[str, Instances]]:
        return [{"instances": self._detect_objects(record)} for record in records]

    def _detect_objects(self, record: dict[str, Any]) -> Instances:
        outputs = self.session.run(None, _build_inputs(record["image"], self.is_bgr))
        corners, scores, classes, *masks = (torch.from_numpy(output[0]) for output in outputs)
        size, boxes = (record["height"], record["width"]), Boxes(corners)
        boxes.scale(size[1] / record["image"].shape[2], size[0] / record["image"].shape[1])
        instances = Instances(size, pred_boxes=boxes, scores=scores, pred_classes=classes)
        if masks:
            instances.pred_masks = nn.functional.interpolate(masks[0][None].byte(), size, mode="nearest-exact")[
                0
            ].bool()
        return instances


def score_graph(graph: onnx.ModelProto, predictor: Predictor, dataset: DetectionDataset) -> dict[str, float]:
    """Returns the AP of `graph` on `dataset` for "bbox" and, if it has masks, "segm"."""
    detector: Any = OnnxDetector(graph, predictor)
    detector = TiledDetector(detector, predictor.cfg) if predictor.cfg.INPUT.TILE_SIZE else detector
    with tempfile.TemporaryDirectory() as directory:
        results = run_evaluators(predictor.cfg, detector, dataset, Path(directory), ("bbox", "segm"))[0]
    return {metric: scores["AP"] for metric, scores in results.items()}
