from dataclasses import replace

import torch

from detr2proj.core.structures import Batch
from tests.support.models import build_small_model


def test_memory_fusion_projects_input_and_all_layer_outputs():
    encoder = build_small_model("stable_dino_r50", {"ENCODER.NUM_LAYERS": 2}).transformer.encoder
    features = build_small_model("stable_dino_r50").transformer.neck(
        [torch.randn(1, c, 4, 4) for c in (128, 256, 512)], Batch(torch.empty(1, 3, 32, 32))
    )
    first_layer_output = encoder.layers[0](features)
    stacked = torch.cat(
        [features.tokens, first_layer_output, encoder.layers[1](replace(features, tokens=first_layer_output))], -1
    )
    torch.testing.assert_close(encoder(features).tokens, encoder.fusion(stacked))
