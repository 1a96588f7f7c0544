"""ResNet-vd, RT-DETR's backbone: a stem of three convolutions, and average pooling in the strided shortcuts."""

from functools import partial

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone
from torch import Tensor, nn
from torch.nn import functional as F

from ...core.convolution import BatchNorm, ConvNorm
from ...core.regions import compile_region
from ...errors import UserError

BLOCK_COUNTS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}


class Block(nn.Module):
    """A basic block if `width` equals `outputs`, and otherwise a bottleneck block."""

    def __init__(self, inputs: int, width: int, outputs: int, *, stride: int, is_first: bool, norm: str) -> None:
        super().__init__()
        build_conv, self.stride = partial(ConvNorm, norm=norm, activation="relu"), stride
        if width == outputs:
            layers = [build_conv(inputs, width, 3, stride=stride), build_conv(width, outputs, 3)]
        else:
            layers = [build_conv(inputs, width), build_conv(width, width, 3, stride=stride), build_conv(width, outputs)]
        self.layers = nn.ModuleList(layers)
        self.shortcut = build_conv(inputs, outputs, activation="none") if is_first else None

    @compile_region(x=(2, 3))
    def forward(self, x: Tensor) -> Tensor:
        if self.shortcut is None:
            residual = x.clone()
        else:
            residual = self.shortcut(F.avg_pool2d(x, 2, ceil_mode=True) if self.stride == 2 else x)
        *layers, last = self.layers
        for layer in layers:
            x = layer(x)
        return last(x, residual)


class ResNetVd(Backbone):
    def __init__(self, depth: int, norm: str) -> None:
        super().__init__()
        build_conv = partial(ConvNorm, kernel_size=3, norm=norm, activation="relu")
        self.stem = nn.Sequential(build_conv(3, 32, stride=2), build_conv(32, 32), build_conv(32, 64))
        self._out_features = ["res2", "res3", "res4", "res5"]
        self._out_feature_strides, self._out_feature_channels, inputs = {}, {}, 64
        for index, (name, count) in enumerate(zip(self._out_features, BLOCK_COUNTS[depth], strict=True)):
            width = 64 << index
            outputs = width if depth < 50 else 4 * width
            first = Block(inputs, width, outputs, stride=2 if index else 1, is_first=True, norm=norm)
            others = (Block(outputs, width, outputs, stride=1, is_first=False, norm=norm) for _ in range(count - 1))
            self.add_module(name, nn.Sequential(first, *others))
            self._out_feature_strides[name], self._out_feature_channels[name], inputs = 4 << index, outputs, outputs

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        x, outputs = F.max_pool2d(self.stem(x), 3, 2, 1), {}
        for name in self._out_features:
            outputs[name] = x = self.get_submodule(name)(x)
        return outputs

    def adapt_pretrained_state(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Adds an identity convolution as the first shortcut, which timm's ResNet-18D and ResNet-34D lack."""
        shortcut = self.get_submodule("res2.0.shortcut").state_dict(prefix="res2.0.shortcut.")
        shortcut["res2.0.shortcut.conv.weight"] = nn.init.dirac_(shortcut["res2.0.shortcut.conv.weight"].clone())
        return shortcut | state


@BACKBONE_REGISTRY.register()
def build_resnet_vd_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> Backbone:
    if (norm := cfg.MODEL.RESNETS.NORM) not in ("BN", "FrozenBN"):
        raise UserError(f"MODEL.RESNETS.NORM {norm!r} is invalid: for ResNet-vd it must be BN or FrozenBN.")
    backbone = ResNetVd(cfg.MODEL.RESNETS.DEPTH, norm)
    for stage in list(backbone.children())[: cfg.MODEL.BACKBONE.FREEZE_AT]:
        for module in stage.requires_grad_(False).modules():
            if isinstance(module, BatchNorm):
                module.frozen = True
    return backbone
