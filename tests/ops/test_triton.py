"""The Triton kernels. They run on the GPU if one is available, and otherwise in the Triton interpreter."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from detr2proj.core.structures import PairGate
from detr2proj.ops import attention, backend
from detr2proj.ops.assignment import solve_with_scipy
from detr2proj.ops.deformable import reference
from detr2proj.ops.gated_attention import RelationGate, compute_fused_attention
from tests.support.sampling import LEVEL_EXTENTS, compute_output_and_gradients, generate_sampling_inputs

triton = pytest.importorskip("triton", reason="Triton exists only for Linux")
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(scope="module")
def subprocess_runner():
    """Calls a function in a subprocess, since Triton reads TRITON_INTERPRET at import time."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TRITON_INTERPRET", str(int(DEVICE.type == "cpu")))
            pool.submit(int).result()
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


def sample_with_triton(value, locations, weights):
    from detr2proj.ops.deformable import gpu

    operands = [tensor.to(DEVICE) for tensor in (value, LEVEL_EXTENTS, locations, weights)]
    output = gpu.forward(*operands)
    grad = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output)
    return [tensor.cpu() for tensor in (output, *gpu.backward(grad, *operands))]


@pytest.mark.parametrize(
    ("channels", "points", "dtype", "tolerance"),
    [(32, 4, torch.float32, 2e-6), (5, 3, torch.float32, 2e-6), (32, 2, torch.float16, 2**-10)],
)
def test_sampling_matches_reference_output_and_gradients(subprocess_runner, channels, points, dtype, tolerance):
    value, locations, weights = generate_sampling_inputs(channels, points)
    tensors = (value.to(dtype), locations, weights)
    expected_tensors = compute_output_and_gradients(reference.sample_levels, *(tensor.double() for tensor in tensors))
    for actual, expected in zip(subprocess_runner(sample_with_triton, *tensors), expected_tensors, strict=True):
        assert (actual - expected).abs().max() < tolerance * expected.abs().max()


def test_invalid_locations_produce_zero_output_and_gradients(subprocess_runner):
    value, locations, weights = generate_sampling_inputs(points=1)
    invalid_locations = torch.tensor([torch.nan, torch.inf, -torch.inf, 1e30])[torch.randint(4, locations.shape)]
    assert not any(result.any() for result in subprocess_runner(sample_with_triton, value, invalid_locations, weights))


def solve_with_triton(costs, row_counts):
    from detr2proj.ops.assignment import gpu

    return gpu.solve_assignment(costs.to(DEVICE), row_counts.to(DEVICE)).cpu()


COST_GENERATORS = {
    "continuous": torch.randn,
    "ties": lambda shape: torch.randint(3, shape).float(),
    "constant": lambda shape: torch.full(shape, 1e6),
    "shared_ranking": lambda shape: torch.randn(shape[0], 1, shape[2]) + 0.01 * torch.randn(shape),
    "repeated_rows": lambda shape: torch.randn(shape[0], shape[1] // 3, shape[2]).repeat_interleave(3, 1),
}
ASSIGNMENT_SHAPES = [(12, 20), (12, 5), (9, 9), (3, 1), (6, 2500)] + [(150, 900), (300, 40)] * (DEVICE.type == "cuda")


@pytest.mark.parametrize("cost_distribution", COST_GENERATORS)
@pytest.mark.parametrize(("row_capacity", "column_count"), ASSIGNMENT_SHAPES)
def test_assignment_equals_scipy_total_cost(subprocess_runner, cost_distribution, row_capacity, column_count):
    row_counts = torch.tensor([0, 1, row_capacity // 2, row_capacity])
    costs = COST_GENERATORS[cost_distribution]((len(row_counts), row_capacity, column_count))
    actual, expected = subprocess_runner(solve_with_triton, costs, row_counts), solve_with_scipy(costs, row_counts)
    for matrix, row_count, *solutions in zip(costs.double(), row_counts, actual, expected, strict=True):
        columns = solutions[0]
        assert (columns[row_count:] == -1).all()
        assert len(columns[columns >= 0].unique()) == (columns >= 0).sum() == min(row_count, column_count)
        totals = [matrix[solution >= 0, solution[solution >= 0]].sum().item() for solution in solutions]
        assert totals[0] == pytest.approx(totals[1], rel=1e-12, abs=1e-12)


def create_attention_inputs(query_count, head_dim, hidden_dim):
    query, key, value = torch.randn(3, 2, 3, query_count, head_dim)
    relation = (2 * torch.rand(2, query_count, query_count) - 1) * (torch.rand(2, query_count, query_count) < 0.5)
    return [query, key, value, relation, *map(torch.randn, [(hidden_dim, 1), (hidden_dim,), (3, hidden_dim), (3,)])]


def compute_attention_gradients(tensors, renormalise, fused):
    tensors = [tensor.to(DEVICE if fused else "cpu").requires_grad_(index != 3) for index, tensor in enumerate(tensors)]
    gate = PairGate(tensors[0].shape[2], RelationGate(tensors[3], tuple(tensors[4:])), renormalise)
    apply_attention = attention._compute_fused_blocks if fused else attention._compute_gated_blocks
    output = torch.cat(apply_attention(*tensors[:3], gate, 0.0), 2)
    grad = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output)
    return [result.detach().cpu() for result in (output, *torch.autograd.grad(output, tensors[:3] + tensors[4:], grad))]


@pytest.mark.parametrize(
    ("query_count", "head_dim", "hidden_dim", "renormalise", "dtype", "tolerance"),
    [
        (70, 32, 16, False, torch.float32, 1e-5),
        (9, 6, 3, True, torch.float32, 1e-5),
        (70, 32, 4, True, torch.float16, 2**-7),
    ],
)
def test_gated_attention_matches_reference(
    subprocess_runner, query_count, head_dim, hidden_dim, renormalise, dtype, tolerance
):
    tensors = create_attention_inputs(query_count, head_dim, hidden_dim)
    tensors[:3] = [tensor.to(dtype) for tensor in tensors[:3]]
    expected_tensors = compute_attention_gradients([tensor.double() for tensor in tensors], renormalise, fused=False)
    for actual, expected in zip(
        subprocess_runner(compute_attention_gradients, tensors, renormalise, True), expected_tensors, strict=True
    ):
        assert (actual - expected).abs().max() < tolerance * expected.abs().max()


def compare_compiled_attention(tensors):
    def apply_attention(query, key, value, relation, *weights):
        return compute_fused_attention(query, key, value, RelationGate(relation, weights), 0.0)

    tensors = [tensor.to(DEVICE).requires_grad_(index != 3) for index, tensor in enumerate(tensors)]
    results = []
    for function in (
        apply_attention,
        torch.compile(apply_attention, fullgraph=True, dynamic=True, backend="aot_eager"),
    ):
        output, _ = function(*tensors)
        results.append([output, *torch.autograd.grad(output.square().sum(), tensors[:3] + tensors[4:])])
    return max(((eager - compiled).norm() / eager.norm()).item() for eager, compiled in zip(*results, strict=True))


def test_gated_attention_is_traced_without_graph_break(subprocess_runner):
    assert subprocess_runner(compare_compiled_attention, create_attention_inputs(9, 16, 4)) < 1e-5


def compute_dropped_weights(tensors):
    """With identity values, the output is the weight matrix. Also returns the gradient of its sum for `value`."""
    query, key, _, relation, *weights = (tensor.to(DEVICE) for tensor in tensors)
    value = torch.eye(query.shape[2], device=DEVICE).expand_as(query).clone().requires_grad_()
    gate = RelationGate(relation, tuple(weights))
    without_dropout, with_dropout = (
        compute_fused_attention(query, key, value, gate, dropout)[0] for dropout in (0.0, 0.25)
    )
    return [x.detach().cpu() for x in (without_dropout, with_dropout, *torch.autograd.grad(with_dropout.sum(), value))]


def test_gated_attention_uses_one_dropout_mask_in_both_passes(subprocess_runner):
    without_dropout, with_dropout, grad_value = subprocess_runner(
        compute_dropped_weights, create_attention_inputs(32, 32, 2)
    )
    keep_mask = with_dropout != 0
    assert keep_mask.float().mean().item() == pytest.approx(0.75, abs=0.02) and not torch.equal(
        keep_mask[0, 0], keep_mask[0, 1]
    )
    torch.testing.assert_close(with_dropout, without_dropout * keep_mask / 0.75)
    torch.testing.assert_close(grad_value[..., 0], with_dropout.sum(2))


def probe_triton():
    with torch.inference_mode():
        return backend._probe_triton(DEVICE)


def test_self_test_passes(subprocess_runner):
    assert subprocess_runner(probe_triton)


def test_self_test_rejects_incorrect_kernel(monkeypatch):
    from detr2proj.ops import self_test

    monkeypatch.setattr(self_test.assignment_kernel, "solve_assignment", solve_with_scipy)
    monkeypatch.setattr(self_test, "sample_with_kernel", lambda value, *_: value[:, :20])
    with pytest.raises(RuntimeError, match="sampling kernel differs"):
        self_test.check_kernels(torch.device("cpu"))


def test_failing_triton_falls_back_with_warning(monkeypatch):
    from detr2proj.ops.assignment import gpu

    monkeypatch.setattr(gpu, "solve_assignment", lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="Triton cannot run on cpu.*ZeroDivisionError"):
        assert not backend._probe_triton.__wrapped__(torch.device("cpu"))


def assert_compiles(kernel, architecture, types, constants):
    """Arguments in neither `types` nor `constants` are float32 pointers."""
    from triton.backends.compiler import GPUTarget

    types = types | dict.fromkeys(constants, "constexpr")
    source = triton.compiler.ASTSource(kernel, {name: types.get(name, "*fp32") for name in kernel.arg_names}, constants)
    compiled = triton.compile(source, GPUTarget("cuda", architecture, 32), {"enable_fp_fusion": True})
    assert f"sm_{architecture}" in compiled.asm["ptx"] and compiled.asm["cubin"]


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_sampling_kernel_compiles(architecture, backward, dtype):
    from detr2proj.ops.deformable import gpu

    constants = dict(heads=8, channels=32, levels=4, points=4, channel_block=32, query_block=32, backward=backward)
    if not backward:
        constants |= dict.fromkeys(["grad_value", "grad_locations", "grad_weights"])
    types = dict(value=f"*{dtype}", out=f"*{dtype}", tokens="i32", queries="i32")
    assert_compiles(gpu.sample_kernel, architecture, types, constants)


@pytest.mark.parametrize("architecture", [80, 90])
def test_assignment_kernel_compiles(architecture):
    from detr2proj.ops.assignment import gpu

    types = dict(row_counts="*i64", float_state="*fp64", index_state="*i32")
    types |= dict.fromkeys(["row_capacity", "column_count", "capacity"], "i32")
    assert_compiles(gpu.assignment_kernel, architecture, types, dict(sink_block=gpu.SINK_BLOCK))


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_gated_attention_kernel_compiles(architecture, direction):
    from detr2proj.ops.gated_attention import gpu

    constants = dict(heads=8, units=16, width=32, dropout=0.1, width_block=32)
    constants |= zip(["row_block", "column_block"], gpu.LAUNCH_CONFIG[direction], strict=False)
    types = dict.fromkeys(["query", "key", "value", "output", "grad_output"], "*bf16") | dict(seed="*i64", count="i32")
    assert_compiles(getattr(gpu, f"{direction}_kernel"), architecture, types, constants)
