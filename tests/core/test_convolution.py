import torch

from detr2proj.core.convolution import BatchNorm, RepConv
from tests.support.models import perturb_parameters


def test_batch_norm_equals_pytorch_but_ignores_non_finite_batches():
    norm, expected_norm, x = BatchNorm(3, frozen=False), torch.nn.BatchNorm2d(3), torch.randn(2, 3, 4, 4)
    torch.testing.assert_close(norm(x), expected_norm(x))
    norm(x * torch.inf)
    torch.testing.assert_close(
        (norm.running_mean, norm.running_var), (expected_norm.running_mean, expected_norm.running_var)
    )


@torch.no_grad()
def test_folded_branches_equal_separate_branches():
    block, x = perturb_parameters(RepConv(4, "BN")), torch.randn(2, 4, 5, 5)
    block(x)
    branches = [branch.norm(branch.conv(x)) for branch in block.eval().children()]
    torch.testing.assert_close(block(x), torch.nn.functional.silu(sum(branches)))
