import torch
from torch.utils._python_dispatch import TorchDispatchMode

from detr2proj.core.structures import Batch
from tests.support.models import build_small_model


def test_rcda_never_allocates_full_attention_matrix():
    class MaxTensorSizeTracker(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args, kwargs=None):
            result = function(*args, **(kwargs or {}))
            self.size = max(self.size, result.numel() if torch.is_tensor(result) else 0)
            return result

    transformer = build_small_model("anchor_detr_r50", {"NUM_HEADS": 8}).transformer
    features = transformer.neck([torch.randn(1, 512, 20, 64)], Batch(torch.empty(1, 3, 32, 32)))
    with MaxTensorSizeTracker() as tracker:
        transformer.encoder(features)
    assert 0 < tracker.size <= 8 * (20 * 64) ** 2 / 8
