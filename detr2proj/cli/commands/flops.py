"""Print a model's parameter count and FLOPs per component."""

from argparse import ArgumentParser, Namespace


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--config-file", required=True, metavar="FILE", help="a path or a built-in config name")
    parser.add_argument("--size", type=int, nargs=2, default=(800, 1066), metavar=("HEIGHT", "WIDTH"))
    parser.add_argument("opts", nargs="*", metavar="KEY VALUE", help="config overrides")


def run_command(args: Namespace) -> None:
    from detectron2.modeling import build_model
    from tabulate import tabulate

    from ...config_loader import load_config
    from ...inference.flops import count_flops

    cfg = load_config(args.config_file, [*args.opts, "MODEL.DEVICE", "cpu", "MODEL.PRECISION", "float32"])
    rows = [(name, count / 1e6, flops / 1e9) for name, count, flops in count_flops(build_model(cfg), *args.size)]
    print(f"One image of {args.size[0]}x{args.size[1]}. A multiply-add is two FLOPs; papers often count it as one.\n")
    print(tabulate(rows, ("part", "parameters (M)", "GFLOP"), floatfmt=".2f"))
