"""Counts FLOPs with PyTorch's counter on the meta device, where no arithmetic is performed."""

import math
from copy import deepcopy
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from ..modeling import DetrDetector

_SAMPLING_OPERATOR = torch.ops.aten.grid_sampler_2d


def _count_sampling_flops(*_: Any, out_shape: torch.Size, **__: Any) -> int:
    return 2 * 5 * math.prod(out_shape)  # multiply-adds for four corners and for the attention weight


def count_flops(model: DetrDetector, height: int, width: int) -> list[tuple[str, int, float]]:
    """Returns rows of (name, parameter count, FLOPs): each part, the deformable sampling subtotal, and the total."""
    model = deepcopy(model).to("meta").eval().requires_grad_(False)
    with FlopCounterMode(display=False, custom_mapping={_SAMPLING_OPERATOR: _count_sampling_flops}) as counter:
        detections = model.select_detections(model.run_on_images([torch.empty(3, height, width, device="meta")]))
        if (inputs := detections.mask_inputs) is not None:  # one mask per detection, as in evaluation
            mask_count = detections.queries.shape[1]
            inputs.decoder.compute_logits(inputs.hidden[:, :mask_count], inputs.boxes[:, :mask_count])
    counts = counter.get_flop_counts()  # by module path, which starts at the class name of an outermost module
    parts = [("backbone", type(model.backbone).__name__, model.backbone)]
    parts += [
        (name, f"{type(model.transformer).__name__}.{name}", model.transformer.get_submodule(name))
        for name in ("neck", "encoder", "query_init", "decoder")
    ]
    rows = [(name, module, sum(counts.get(path, {}).values())) for name, path, module in parts]
    if (mask_head := model.transformer.mask_head) is not None:
        rows += [("mask_head", mask_head, counter.get_total_flops() - sum(flops for _, _, flops in rows))]
    rows += [("of these, deformable sampling", torch.nn.Identity(), counts["Global"].get(_SAMPLING_OPERATOR, 0))]
    rows += [("total", model, counter.get_total_flops())]
    return [(name, sum(parameter.numel() for parameter in module.parameters()), flops) for name, module, flops in rows]
