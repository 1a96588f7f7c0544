"""Small real-time detectors of the transformers library, with seeded and perturbed weights."""

from contextlib import ExitStack

import torch
import transformers

_DECODER = dict(d_model=64, decoder_ffn_dim=64, decoder_layers=2, num_queries=12, id2label=dict(enumerate("abcde")))
_HYBRID = _DECODER | dict(encoder_hidden_dim=64, encoder_ffn_dim=96, decoder_in_channels=[64] * 3, num_denoising=0)
_RESNET_18 = dict(depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], layer_type="basic", out_indices=[2, 3, 4])
_HGNET_B0 = dict(
    stem_channels=[3, 16, 16],
    stage_in_channels=[16, 64, 256, 512],
    stage_mid_channels=[16, 32, 64, 128],
    stage_out_channels=[64, 256, 512, 1024],
    hidden_sizes=[64, 256, 512, 1024],
    stage_num_blocks=[1, 1, 2, 1],
    stage_numb_of_layers=[3] * 4,
    use_learnable_affine_block=True,
)
_VIT = dict(hidden_size=32, num_attention_heads=2, num_hidden_layers=6)
_RT_DETR = _HYBRID | dict(encoder_in_channels=[128, 256, 512], hidden_expansion=0.5)
_D_FINE = _HYBRID | dict(hidden_expansion=0.5, depth_mult=0.67)
_RF_DETR = _DECODER | dict(dropout=0.0, decoder_n_points=2, group_detr=3, decoder_cross_attention_heads=4)
# Per model: the class name prefix, its settings, the backbone's class name prefix and the backbone's settings.
_MODELS = {
    "rtdetr": ("RTDetr", _RT_DETR, "RTDetrResNet", _RESNET_18),
    "rtdetr_v2": ("RTDetrV2", _RT_DETR, "RTDetrResNet", _RESNET_18),
    "rtdetr_v2_bottleneck": ("RTDetrV2", _HYBRID, "RTDetrResNet", dict(out_indices=[2, 3, 4])),
    "dfine": (
        "DFine",
        _D_FINE | dict(encoder_in_channels=[256, 512, 1024], decoder_n_points=[3, 6, 3]),
        "HGNetV2",
        _HGNET_B0 | dict(out_indices=[2, 3, 4]),
    ),
    "dfine_two_levels": (
        "DFine",
        _D_FINE
        | dict(encoder_in_channels=[512, 1024], decoder_n_points=[6, 6], feat_strides=[16, 32], hidden_expansion=0.34)
        | dict(encode_proj_layers=[1], num_feature_levels=2, decoder_in_channels=[64, 64]),
        "HGNetV2",
        _HGNET_B0 | dict(out_indices=[3, 4]),
    ),
    "rf_detr": (
        "RfDetr",
        _RF_DETR,
        "RfDetrDinov2",
        _VIT | dict(patch_size=16, image_size=128, num_windows=2, out_indices=[2, 4, 6]),
    ),
    "rf_detr_base": ("RfDetr", _RF_DETR, "RfDetrDinov2", _VIT | dict(image_size=154, out_indices=[2, 5])),
}


def build_reference_model(name, **options):
    torch.manual_seed(0)
    family, settings, backbone_family, backbone_settings = _MODELS[name]
    backbone_config = getattr(transformers, f"{backbone_family}Config")(**backbone_settings)
    config = getattr(transformers, f"{family}Config")(backbone_config=backbone_config, **(settings | options))
    model = getattr(transformers, f"{family}ForObjectDetection")(config).eval()
    for parameter in model.parameters():  # zero-initialised layers would hide errors
        parameter.data += 0.05 * torch.randn_like(parameter)
    with ExitStack() as hooks, torch.no_grad():
        for module in model.modules():
            if hasattr(module, "running_var"):
                hooks.enter_context(module.register_forward_pre_hook(_calibrate_norm))
        model(torch.rand(1, 3, 224, 224))
    return model


def _calibrate_norm(norm, inputs):
    """Keeps features at unit scale. Fully centring them would make the random network amplify rounding errors."""
    norm.running_mean.copy_(0.3 * inputs[0].mean((0, 2, 3)))
    norm.running_var.copy_(inputs[0].square().mean((0, 2, 3)) + 1e-3)
