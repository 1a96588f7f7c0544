"""Times deformable sampling against its `grid_sample` definition, for one encoder layer."""

import argparse
import math
import statistics
import time
from collections.abc import Callable

import torch

from detr2proj.ops.deformable import get_kernel_name, reference, sample_deformable


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, nargs=2, default=(800, 1066), metavar=("HEIGHT", "WIDTH"))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=["cpu", "cuda"])
    args = parser.parse_args()

    torch.set_default_device(args.device)
    synchronize = getattr(torch, args.device).synchronize
    torch.manual_seed(0)
    height, width = args.size
    shapes = [(math.ceil(height / stride), math.ceil(width / stride)) for stride in (8, 16, 32, 64)]
    axes = [[(torch.arange(side) + 0.5) / side for side in shape] for shape in shapes]
    centres = torch.cat([torch.cartesian_prod(*pair).flip(-1) for pair in axes])
    token_count = len(centres)
    value = torch.randn(1, token_count, 8, 32, requires_grad=True)
    weights = torch.rand(1, token_count, 8, 4, 4, requires_grad=True)
    grad = torch.randn(1, token_count, 8, 32)
    offsets = 3 * torch.randn(1, token_count, 8, 4, 4, 2) / torch.tensor(shapes).flip(-1)[:, None]
    layouts = {"near the query": centres[:, None, None, None] + offsets, "anywhere": torch.rand_like(offsets)}

    def measure_milliseconds(sample: Callable[..., torch.Tensor], locations: torch.Tensor, backward: bool) -> float:
        synchronize()
        start = time.perf_counter()
        with torch.set_grad_enabled(backward):
            output = sample(value, shapes, locations.requires_grad_(), weights)
        if backward:
            torch.autograd.grad(output, (value, locations, weights), grad)
        synchronize()
        return 1000 * (time.perf_counter() - start)

    print(f"| Points | Pass | grid_sample | {get_kernel_name(value.device)} | Ratio |\n|---|---|---|---|---|")
    for layout, locations in layouts.items():
        for backward in (False, True):
            round_timings = [
                [
                    measure_milliseconds(sample, locations, backward)
                    for sample in (reference.sample_levels, sample_deformable)
                ]
                for _ in range(args.rounds + 1)
            ]
            reference_ms, kernel_ms = map(statistics.median, zip(*round_timings[1:], strict=True))
            name = "forward and backward" if backward else "forward"
            print(
                f"| {layout} | {name} | {reference_ms:.1f} ms | {kernel_ms:.2f} ms | {reference_ms / kernel_ms:.1f}x |"
            )


if __name__ == "__main__":
    main()
