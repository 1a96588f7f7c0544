"""Compares gradients with those that the official implementations recorded."""

from collections import Counter

import torch

from detr2proj.checkpoint.convert import convert_state_dict, detect_layout
from tests.support.models import get_trainable_parameters


def compute_gradient_norms_by_official_key(model, official_state):
    """Maps each parameter to its official keys by converting a state dict whose tensors hold their own index."""
    keys_by_tensor_id = {}
    for key, tensor in official_state.items():
        keys_by_tensor_id.setdefault(id(tensor), []).append(key)  # aliased keys share one tensor
    index_state = {
        key: torch.full(official_state[key].shape, float(index))
        for index, keys in enumerate(keys_by_tensor_id.values())
        for key in keys
    }
    source_indices = convert_state_dict(index_state, detect_layout(index_state))
    squared_norms = Counter()
    for name, parameter in get_trainable_parameters(model).items():
        squared_norms[int(source_indices[name].flatten()[0])] += parameter.grad.double().square().sum().item()
    return {
        tuple(keys): squared_norms[index] ** 0.5
        for index, keys in enumerate(keys_by_tensor_id.values())
        if index in squared_norms
    }
