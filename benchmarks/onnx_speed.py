"""Times ONNX files in ONNX Runtime, beside the processor's float32 and INT8 rates for one large matrix product."""

import argparse
import statistics
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

_SIDE = 2048


def measure_product_rate(operator: str, input_type: type, weight_type: type) -> float:
    """Returns the operations per second of `operator` with a constant weight."""
    x: np.ndarray = np.ones((_SIDE, _SIDE), input_type)
    weight = numpy_helper.from_array(np.ones((_SIDE, _SIDE), weight_type), "w")
    inputs = [helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)]
    nodes, outputs = [helper.make_node(operator, ["x", "w"], ["y"])], [helper.make_empty_tensor_value_info("y")]
    graph = helper.make_graph(nodes, "product", inputs, outputs, [weight])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return 2 * _SIDE**3 / min(timeit.repeat(partial(session.run, None, {"x": x}), number=1, repeat=10))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--size", type=int, nargs=2, default=(800, 1066), metavar=("HEIGHT", "WIDTH"))
    args = parser.parse_args()
    rates = (
        measure_product_rate("MatMul", np.float32, np.float32),
        measure_product_rate("MatMulInteger", np.uint8, np.int8),
    )
    print(f"A matrix product runs at {rates[0] / 1e9:.0f} GOP/s in float32, and at {rates[1] / 1e9:.0f} in INT8.")
    inputs = {"images": 255 * np.random.rand(1, 3, *args.size).astype(np.float32), "sizes": np.array([args.size])}
    for file in args.files:
        run_session = partial(onnxruntime.InferenceSession(file).run, None, inputs)
        seconds = statistics.median(timeit.repeat(run_session, number=1, repeat=6)[1:])
        print(f"{file.name}: {1e3 * seconds:.0f} ms, {file.stat().st_size / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
