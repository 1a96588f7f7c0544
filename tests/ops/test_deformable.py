import pytest
import torch

from detr2proj.ops.deformable import reference, sample_deformable
from tests.support.sampling import LEVEL_EXTENTS, LEVEL_SHAPES, compute_output_and_gradients, generate_sampling_inputs


@pytest.fixture(autouse=True)
def two_threads():
    """The kernels use PyTorch's thread count, and a data race requires at least 2 threads."""
    original_thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(original_thread_count)


@pytest.mark.parametrize(("channels", "points"), [(32, 4), (5, 3)])
@pytest.mark.parametrize("seed", range(3))
def test_kernel_matches_reference_output_and_gradients(channels, points, seed):
    tensors = generate_sampling_inputs(channels, points, seed)
    expected_tensors = compute_output_and_gradients(reference.sample_levels, *(tensor.double() for tensor in tensors))
    for actual, expected in zip(
        compute_output_and_gradients(sample_deformable, *tensors), expected_tensors, strict=True
    ):
        assert (actual - expected).abs().max() < 2e-6 * expected.abs().max()


def test_kernel_interpolates_cell_centres_and_zero_pads_borders():
    value = torch.tensor([1.0, 2.0, 3.0, 4.0]).view(1, 4, 1, 1).expand(-1, -1, -1, 32)
    points = torch.tensor([[0.25, 0.25], [0.75, 0.25], [0.5, 0.5], [1.0, 0.75], [1.0, 1.0], [1.3, 0.5]])
    locations = points.view(1, 6, 1, 1, 1, 2).expand(-1, -1, -1, -1, 4, -1)
    output = sample_deformable(value, [(2, 2)], locations, torch.full((1, 6, 1, 1, 4), 0.25))
    assert output[0, :, 0, 0].tolist() == [1, 2, 2.5, 2, 1, 0]


@pytest.mark.parametrize("invalid_location", [float("nan"), float("inf"), -float("inf"), 1e30])
def test_invalid_locations_produce_zero_output_and_gradients(invalid_location):
    value, locations, weights = generate_sampling_inputs()
    results = compute_output_and_gradients(
        sample_deformable, value, torch.full_like(locations, invalid_location), weights
    )
    assert not any(result.any() for result in results)


def test_kernel_rejects_mismatched_shapes():
    value, locations, weights = generate_sampling_inputs()
    with pytest.raises(ValueError, match="Shapes disagree"):
        sample_deformable(value[:, 1:], LEVEL_SHAPES, locations, weights)


def test_operator_passes_opcheck():
    value, locations, weights = (tensor.requires_grad_() for tensor in generate_sampling_inputs())
    arguments = (value, LEVEL_EXTENTS, locations, weights)
    results = torch.library.opcheck(torch.ops.detr2proj.deformable_sample.default, arguments)
    assert set(results.values()) == {"SUCCESS"}


def test_kernel_matches_reference_for_bfloat16_values():
    value, locations, weights = generate_sampling_inputs()
    expected_tensors = compute_output_and_gradients(
        reference.sample_levels, value.bfloat16().float(), locations, weights
    )
    actual_tensors = compute_output_and_gradients(sample_deformable, value.bfloat16(), locations, weights)
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        assert (actual - expected).abs().max() < 2**-7 * expected.abs().max()
