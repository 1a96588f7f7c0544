"""torchvision's ResNets, under Detectron2's names, with frozen batch norm folded into the convolutions."""

import torch
from detectron2.config import CfgNode
from detectron2.layers import Conv2d, ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone, build_resnet_backbone
from detectron2.modeling.backbone.resnet import (
    BasicBlock,
    BasicStem,
    BottleneckBlock,
    DeformBottleneckBlock,
    ResNetBlockBase,
)
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import deform_conv2d

from ...core.convolution import fold_batch_norm
from ...core.regions import compile_region
from ...ops.linear import apply_convolution
from ..validation import list_backbone_features

_STAGES = ["res2", "res3", "res4", "res5"]


class FoldedConv2d(Conv2d):
    """Folds the frozen batch norm into the weights, instead of applying it to the much larger output."""

    def forward(self, x: Tensor, relu: bool = False, residual: Tensor | None = None) -> Tensor:
        kernel, bias = fold_batch_norm(self.weight, self.norm)
        return apply_convolution(self, x, kernel, bias, "relu" if relu else "none", residual)


class FoldedStem(BasicStem):
    @compile_region(x=(2, 3))
    def forward(self, x: Tensor) -> Tensor:
        return F.max_pool2d(self.conv1(x, relu=True), kernel_size=3, stride=2, padding=1)


def _compute_shortcut(block: ResNetBlockBase, x: Tensor, overwrite: bool) -> Tensor:
    """Returns the residual that the block's last convolution adds its output to."""
    if block.shortcut is not None:
        return block.shortcut(x)
    return x if overwrite else x.clone()


class FoldedBasicBlock(BasicBlock):
    @compile_region(x=(2, 3))
    def forward(self, x: Tensor, overwrite: bool = False) -> Tensor:
        return self.conv2(self.conv1(x, relu=True), relu=True, residual=_compute_shortcut(self, x, overwrite))


class FoldedBottleneckBlock(BottleneckBlock):
    @compile_region(x=(2, 3))
    def forward(self, x: Tensor, overwrite: bool = False) -> Tensor:
        bottleneck = self.conv2(self.conv1(x, relu=True), relu=True)
        return self.conv3(bottleneck, relu=True, residual=_compute_shortcut(self, x, overwrite))


class DeformableBlock(DeformBottleneckBlock):
    """Detectron2's block, with torchvision's deformable convolution in place of Detectron2's compiled extension."""

    @compile_region()
    def forward(self, x: Tensor, overwrite: bool = False) -> Tensor:
        y, conv = self.conv1(x).relu(), self.conv2
        offsets, mask = self.conv2_offset(y), None
        if self.deform_modulated:
            offsets, mask_logits = offsets.split(2 * offsets.shape[1] // 3, 1)
            mask = mask_logits.sigmoid()
        y = deform_conv2d(y, offsets, conv.weight, None, conv.stride, conv.padding, conv.dilation, mask)
        return (self.conv3(conv.norm(y).relu()) + _compute_shortcut(self, x, overwrite=True)).relu()


class FoldedStage(nn.Sequential):
    """Without gradients, blocks accumulate in place into one feature map, unless a hook may reference it."""

    def forward(self, x: Tensor) -> Tensor:
        has_hooks = any(module._forward_hooks or module._forward_pre_hooks for module in self.modules())
        for index, block in enumerate(self):
            x = block(x, index > 0 and not has_hooks)
        return x


_FOLDED_CLASSES = {
    folded.__base__: folded
    for folded in (FoldedConv2d, FoldedStem, FoldedBasicBlock, FoldedBottleneckBlock, FoldedStage)
}


@BACKBONE_REGISTRY.register()
def build_detr_resnet_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> Backbone:
    cfg = cfg.clone()
    cfg.defrost()
    settings = cfg.MODEL.RESNETS
    settings.OUT_FEATURES = [name for name in list_backbone_features(cfg) if name in _STAGES] or _STAGES
    resnet = build_resnet_backbone(cfg, input_shape)
    if settings.RES5_DILATION == 2 and hasattr(resnet, "res5"):
        # torchvision, and so every DC5 checkpoint, dilates res5's blocks 1, 2, 2; Detectron2 uses 2, 2, 2.
        resnet.res5[0].conv2.dilation = resnet.res5[0].conv2.padding = (1, 1)
    for module in resnet.modules():  # only `forward` changes; weights and their names stay Detectron2's
        if isinstance(module, DeformBottleneckBlock):
            module.__class__ = DeformableBlock
        elif settings.NORM == "FrozenBN" and getattr(module, "norm", True) is not None:
            module.__class__ = _FOLDED_CLASSES.get(type(module), type(module))
    return resnet.to(memory_format=torch.channels_last)
