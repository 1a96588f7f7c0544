"""The optimiser and learning rate schedule of the DETR papers."""

from collections import defaultdict

import torch
from detectron2 import solver
from detectron2.config import CfgNode
from torch import nn

from ..checkpoint.layouts import LABELS
from ..core.convolution import BatchNorm
from ..errors import UserError

_SAMPLING_PARAMETERS = (".offsets.", "query_init.point.")  # Deformable DETR lowers their learning rate
_NORM_TYPES = (nn.LayerNorm, nn.GroupNorm, nn.BatchNorm2d, nn.SyncBatchNorm, BatchNorm)


def build_optimizer(cfg: CfgNode, model: nn.Module) -> torch.optim.AdamW:
    """Returns AdamW for `model`. Weight decay includes biases and, if SOLVER.DECAY_NORMS is True, norm layers."""
    norms = [module for module in model.modules() if isinstance(module, _NORM_TYPES) and not cfg.SOLVER.DECAY_NORMS]
    exempt = {parameter for module in norms for parameter in module.parameters()}
    parameters_by_settings = defaultdict(list)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            is_exempt = parameter in exempt or (name == LABELS and not cfg.SOLVER.DECAY_LABEL_EMBEDDING)
            weight_decay = 0.0 if is_exempt else cfg.SOLVER.WEIGHT_DECAY
            parameters_by_settings[_get_lr_multiplier(cfg, model, name), weight_decay].append(parameter)
    groups = [
        {"params": parameters, "lr": cfg.SOLVER.BASE_LR * multiplier, "weight_decay": weight_decay}
        for (multiplier, weight_decay), parameters in sorted(parameters_by_settings.items(), reverse=True)
    ]
    return torch.optim.AdamW(groups, fused=True)


def _get_lr_multiplier(cfg: CfgNode, model: nn.Module, name: str) -> float:
    if name.startswith("backbone."):
        get_depth = getattr(model.backbone, "get_parameter_depth", lambda name: 0)
        return cfg.SOLVER.BACKBONE_MULTIPLIER * cfg.SOLVER.LAYER_DECAY ** get_depth(name.removeprefix("backbone."))
    if any(part in name for part in _SAMPLING_PARAMETERS):
        return cfg.SOLVER.SAMPLING_MULTIPLIER
    return cfg.SOLVER.PLUGIN_MULTIPLIER if ".decoder.plugin." in name else 1.0


def compute_lr_milestones(cfg: CfgNode) -> tuple[int, ...]:
    """Resolves SOLVER.STEPS: a value below 1 is a fraction of MAX_ITER, and steps from MAX_ITER on are dropped."""
    max_iter = cfg.SOLVER.MAX_ITER
    steps = {round(step * max_iter) if step < 1 else int(step) for step in cfg.SOLVER.STEPS}
    return tuple(sorted(step for step in steps if 0 < step < max_iter))


def build_lr_scheduler(cfg: CfgNode, optimizer: torch.optim.Optimizer) -> torch.optim.lr_scheduler.LRScheduler:
    cfg = cfg.clone()
    cfg.defrost()
    cfg.SOLVER.STEPS = compute_lr_milestones(cfg)
    cfg.SOLVER.WARMUP_ITERS = min(cfg.SOLVER.WARMUP_ITERS, cfg.SOLVER.MAX_ITER // 2)
    return solver.build_lr_scheduler(cfg, optimizer)


def get_max_gradient_norm(cfg: CfgNode) -> float:
    clipping = cfg.SOLVER.CLIP_GRADIENTS
    if clipping.ENABLED and clipping.CLIP_TYPE != "full_model":
        raise UserError(f"SOLVER.CLIP_GRADIENTS.CLIP_TYPE must be 'full_model', got {clipping.CLIP_TYPE!r}.")
    return clipping.CLIP_VALUE if clipping.ENABLED else float("inf")
