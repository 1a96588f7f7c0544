"""DINOv2's Vision Transformer, with RF-DETR's optional window attention."""

import re

import torch
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone
from torch import Tensor, nn
from torch.nn import functional as F

from ...core.attention.dense import DenseAttention
from ...core.attention.functional import merge_heads
from ...core.layers import FeedForward
from ...core.regions import compile_region
from ...errors import UserError
from ..validation import list_backbone_features

_NORM_EPS = 1e-6


class Block(nn.Module):
    """A pre-norm block with layer scale."""

    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.attention_norm, self.attention = nn.LayerNorm(dim, _NORM_EPS), DenseAttention(dim=dim, heads=heads)
        self.feed_forward_norm = nn.LayerNorm(dim, _NORM_EPS)
        self.feed_forward = FeedForward(dim, 4 * dim, activation="gelu")
        self.attention_scale, self.feed_forward_scale = (nn.Parameter(torch.ones(dim)) for _ in range(2))

    @compile_region(x=(1,))
    def forward(self, x: Tensor) -> Tensor:
        y = self.attention_norm(x)
        update = self.attention.output(merge_heads(self.attention.compute_head_outputs(y, y, y, None)))
        x = torch.addcmul(x, self.attention_scale, update)
        return torch.addcmul(x, self.feed_forward_scale, self.feed_forward(self.feed_forward_norm(x)))


class VisionTransformer(Backbone):
    """The output `block<n>` is the normalised state after n blocks. Blocks after the last output are omitted.

    The patch grid is cut into `window_count` x `window_count` windows, each with a copy of the class token. Only
    the blocks whose zero-based index is in `global_blocks` attend across windows. An input is resized to the nearest
    multiple of the window grid, which keeps fractional coordinates exact.
    """

    def __init__(
        self,
        *,
        dim: int,
        heads: int,
        patch_size: int,
        grid_size: int,
        window_count: int,
        global_blocks: list[int],
        output_depths: list[int],
    ) -> None:
        super().__init__()
        self.patch_size, self.grid_size, self.window_count = patch_size, grid_size, window_count
        self.global_blocks, self.output_depths = global_blocks, output_depths
        self.patch_embedding = nn.Conv2d(3, dim, patch_size, patch_size)
        self.class_token = nn.Parameter(torch.zeros(1, 1, dim))
        self.positions = nn.Parameter(0.02 * torch.randn(1, 1 + grid_size**2, dim))  # the class token's comes first
        self.blocks = nn.ModuleList(Block(dim, heads) for _ in range(max(output_depths)))
        self.norm = nn.LayerNorm(dim, _NORM_EPS)
        self._out_features = [f"block{depth}" for depth in output_depths]
        self._out_feature_strides = dict.fromkeys(self._out_features, patch_size)
        self._out_feature_channels = dict.fromkeys(self._out_features, dim)

    def _embed_patches(self, images: Tensor) -> Tensor:
        """Returns the patch tokens [B, h, w, D], including their positions."""
        multiple = self.patch_size * self.window_count
        size = [max(1, (side + multiple // 2) // multiple) * multiple for side in images.shape[2:]]
        if size != list(images.shape[2:]):
            images = F.interpolate(images, size, mode="bilinear")
        patches = self.patch_embedding(images)
        positions = self.positions[:, 1:].unflatten(1, (self.grid_size, -1)).permute(0, 3, 1, 2)
        if patches.shape[2:] != positions.shape[2:]:
            positions = F.interpolate(positions, patches.shape[2:], mode="bicubic", antialias=True)
        return (patches + positions).permute(0, 2, 3, 1)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        patches, count = self._embed_patches(images), self.window_count
        batch, height, width, dim = patches.shape
        windows = patches.reshape(batch, count, height // count, count, width // count, dim).transpose(2, 3)
        class_tokens = (self.class_token + self.positions[:, :1]).expand(batch * count**2, -1, -1)
        x, outputs = torch.cat([class_tokens, windows.reshape(batch * count**2, -1, dim)], 1), {}
        for index, block in enumerate(self.blocks):
            x = block(x.view(batch, -1, dim)).view_as(x) if index in self.global_blocks else block(x)
            if index + 1 in self.output_depths:
                cells = self.norm(x[:, 1:]).view_as(windows).transpose(2, 3)
                outputs[f"block{index + 1}"] = cells.reshape_as(patches).permute(0, 3, 1, 2)
        return outputs

    def adapt_pretrained_state(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Drops the blocks that follow the last output."""
        return {key: tensor for key, tensor in state.items() if self.get_parameter_depth(key) >= 0}

    def get_parameter_depth(self, name: str) -> int:
        """Returns the number of blocks between the parameter `name` and the last output, for layer-wise decay."""
        if match := re.match(r"blocks\.(\d+)", name):
            return len(self.blocks) - 1 - int(match[1])
        return 0 if name.startswith("norm.") else len(self.blocks)


@BACKBONE_REGISTRY.register()
def build_vit_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> Backbone:
    settings, names = cfg.MODEL.VIT, list_backbone_features(cfg)
    if not names or not all(re.fullmatch(r"block[1-9]\d?", name) for name in names):
        raise UserError(f"MODEL.DETR.IN_FEATURES {names} is invalid: a ViT's outputs are block1, block2 and so on.")
    backbone = VisionTransformer(
        dim=settings.DIM,
        heads=settings.NUM_HEADS,
        patch_size=settings.PATCH_SIZE,
        grid_size=settings.GRID_SIZE,
        window_count=settings.NUM_WINDOWS,
        global_blocks=list(settings.GLOBAL_BLOCKS),
        output_depths=sorted(int(name.removeprefix("block")) for name in names),
    )
    for name, parameter in backbone.named_parameters():  # FREEZE_AT counts the embeddings, then each block
        parameter.requires_grad_(
            len(backbone.blocks) - backbone.get_parameter_depth(name) >= cfg.MODEL.BACKBONE.FREEZE_AT
        )
    return backbone
