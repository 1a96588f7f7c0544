"""timm's feature backbones, by name."""

import re
from functools import partial
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone
from torch import Tensor
from torch.nn import functional as F

from ...core.convolution import fold_batch_norm
from ...errors import UserError
from ...ops.linear import apply_convolution
from ..validation import list_backbone_features


def _apply_folded_unit(unit: Any, x: Tensor) -> Tensor:
    """Computes one of HGNetv2's convolution units, with its frozen batch norm folded into the kernel."""
    kernel, bias = fold_batch_norm(unit.conv.weight, unit.bn)
    x = apply_convolution(unit.conv, x, kernel, bias, "relu" if unit.use_act else "none")
    return torch.addcmul(unit.lab.bias, x, unit.lab.scale) if hasattr(unit.lab, "scale") else x


def _apply_zero_padded_stem(stem: Any, x: Tensor) -> Tensor:
    """Computes HGNetv2's stem as D-FINE does. timm's differs at the border, wherever `stem1` is negative."""
    x = F.pad(stem.stem1(x), (0, 1, 0, 1))
    branch = stem.stem2b(F.pad(stem.stem2a(x), (0, 1, 0, 1)))
    return stem.stem4(stem.stem3(torch.cat([F.max_pool2d(x, 2, 1), branch], 1)))


class TimmBackbone(Backbone):
    """Wraps a timm feature model. As in a ResNet, the output of stride 2^n is named `res<n>`."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        strides = model.feature_info.reduction()
        self._out_features = [f"res{stride.bit_length() - 1}" for stride in strides]
        self._out_feature_strides = dict(zip(self._out_features, strides, strict=True))
        self._out_feature_channels = dict(zip(self._out_features, model.feature_info.channels(), strict=True))

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        maps = self.model(x)
        if getattr(self.model, "output_fmt", None) == "NHWC":
            maps = [level.permute(0, 3, 1, 2) for level in maps]
        return dict(zip(self._out_features, maps, strict=True))

    def convert_state_dict(self, classifier_state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Selects the backbone's weights from `classifier_state`. Feature models rename `layers.0` to `layers_0`."""
        flattened = {re.sub(r"^(\w+)\.", r"\1_", key): tensor for key, tensor in classifier_state.items()}
        candidates = flattened | classifier_state
        return {f"model.{key}": candidates[key] for key in self.model.state_dict() if key in candidates}


def get_timm_normalisation(name: str) -> tuple[list[float], list[float]] | None:
    """Returns the pixel mean and standard deviation, on a 0-255 scale, of the pretrained timm model `name`, or None."""
    import timm

    settings = timm.models.get_pretrained_cfg(name) if timm.is_model(name) else None
    if settings is None:
        return None
    return [round(255 * x, 4) for x in settings.mean], [round(255 * x, 4) for x in settings.std]


@BACKBONE_REGISTRY.register()
def build_timm_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> Backbone:
    import timm  # slow to import, and only these backbones need it

    name = cfg.MODEL.TIMM.NAME
    options: dict[str, Any] = {"features_only": True, "drop_path_rate": cfg.MODEL.TIMM.DROP_PATH or None}
    if not timm.is_model(name):
        raise UserError(f"MODEL.TIMM.NAME '{name}' is not a timm model; see timm.list_models().")
    if timm.models.is_model_in_modules(name, ["swin_transformer", "swin_transformer_v2"]):
        options |= {"strict_img_size": False, "always_partition": True}  # shifted windows at any size
    backbone = TimmBackbone(timm.create_model(name, **options))
    stages = [stage in list_backbone_features(cfg) for stage in backbone.output_shape()]
    if any(stages) and not stages[-1]:  # later stages would get no gradient
        indices = [i for i, used in zip(backbone.model.feature_info.out_indices, stages, strict=True) if used]
        backbone = TimmBackbone(timm.create_model(name, out_indices=indices, **options))
    for module in backbone.modules():
        if isinstance(module, timm.layers.PatchEmbed):
            module.dynamic_img_pad = True  # type: ignore[misc]  # few models take it as an argument
    timm.layers.freeze_batch_norm_2d(backbone.model)  # detection batches are too small to estimate batch statistics
    if timm.models.is_model_in_modules(name, ["hgnet"]):
        for module in backbone.to(memory_format=torch.channels_last).modules():
            if isinstance(module, timm.models.hgnet.ConvBNAct):
                module.forward = partial(_apply_folded_unit, module)  # type: ignore[method-assign]
            elif isinstance(module, timm.models.hgnet.StemV2) and cfg.MODEL.TIMM.ZERO_PADDED_POOL:
                module.forward = partial(_apply_zero_padded_stem, module)  # type: ignore[method-assign]
    return backbone
