"""Inputs for deformable sampling."""

import torch

LEVEL_SHAPES = [(7, 9), (4, 5), (1, 3)]


LEVEL_EXTENTS = torch.tensor(LEVEL_SHAPES).flip(1).float()


def generate_sampling_inputs(channels=32, points=4, seed=0):
    torch.manual_seed(seed)
    value = torch.randn(2, sum(h * w for h, w in LEVEL_SHAPES), 3, channels)
    locations = torch.rand(2, 50, 3, len(LEVEL_SHAPES), points, 2) * 1.8 - 0.4  # many are outside [0, 1]
    return value, locations, torch.randn(2, 50, 3, len(LEVEL_SHAPES), points)


def compute_output_and_gradients(sample, value, locations, weights):
    leaves = [tensor.clone().requires_grad_() for tensor in (value, locations, weights)]
    output = sample(leaves[0], LEVEL_SHAPES, *leaves[1:])
    grad = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output.dtype)
    return output, *torch.autograd.grad(output, leaves, grad)
