"""The optimised CPU operators match their reference implementations."""

import pytest
import torch

from detr2proj.core.layers import FeedForward
from detr2proj.ops import linear
from detr2proj.ops.attention import compute_attention
from detr2proj.ops.chunking import apply_in_chunks
from detr2proj.ops.dropout import ReluDropout, apply_dropout


@pytest.mark.parametrize("thread_count", [1, 2])
def test_apply_linear_matches_torch_output_and_gradients(thread_count, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: thread_count)
    inputs = [torch.randn(shape, requires_grad=True) for shape in [(2, 900, 16), (8, 16), (8,)]]
    actual, expected = linear.apply_linear(*inputs), torch.nn.functional.linear(*inputs)
    actual, expected = ((output, *torch.autograd.grad(output.square().mean(), inputs)) for output in (actual, expected))
    torch.testing.assert_close(actual, expected)


def test_dropout_preserves_mean_and_uses_torch_seed():
    x = torch.ones(400, 501)
    dropped = apply_dropout(x, 0.1)
    assert dropped.unique().tolist() == pytest.approx([0, 1 / 0.9]) and not torch.equal(dropped, apply_dropout(x, 0.1))
    assert (dropped == 0).float().mean().item() == pytest.approx(0.1, abs=0.003)
    torch.manual_seed(0)
    assert torch.equal(dropped, apply_dropout(x, 0.1))


def test_relu_dropout_matches_unfused_operations():
    x, results = torch.randn(30, 40, requires_grad=True), []
    for function in (ReluDropout.apply, lambda x, probability: apply_dropout(x.relu(), probability)):
        torch.manual_seed(0)
        output = function(x, 0.3)
        results.append((output, torch.autograd.grad(output.sum(), x)))
    torch.testing.assert_close(*results)


def test_attention_with_dropout_matches_fused_masking():
    query, key, value = torch.randn(3, 2, 2, 5, 8)
    attention_mask = torch.eye(5, dtype=torch.bool)
    torch.testing.assert_close(
        compute_attention(query, key, value, attention_mask, dropout=1e-9),
        compute_attention(query, key, value, attention_mask),
    )


def test_chunked_feed_forward_matches_unchunked():
    block, x = FeedForward(8, 64), torch.randn(2, 1300, 8)
    hidden = (x @ block.expand.weight.T + block.expand.bias).relu()
    torch.testing.assert_close(apply_in_chunks(block, x), hidden @ block.contract.weight.T + block.contract.bias)
