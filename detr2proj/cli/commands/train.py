"""Train or evaluate a detector."""

from argparse import ArgumentParser, Namespace
from functools import partial

from ... import __version__
from ...errors import UserError
from ..allocator import disable_heap_trimming
from ..imports import import_user_modules


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--config-file",
        metavar="FILE",
        help="a path, or a built-in config such as ease_dino_tiny; optional with --eval-only",
    )
    add("--train-data", metavar="PATH", help="a COCO, Pascal VOC, YOLO or labelme export: a directory or a file")
    add(
        "--val-data",
        metavar="PATH",
        help="same formats as --train-data (default: its validation split, or 20%% of its images)",
    )
    add("--eval-only", action="store_true", help="evaluate MODEL.WEIGHTS instead of training")
    add("--tile-size", type=int, metavar="PIXELS", help="train and evaluate on tiles; sets INPUT.TILE_SIZE")
    add(
        "--class-map",
        action="append",
        metavar="NAME=NEW_NAME",
        help="rename a class of the data, or with NAME= remove it; may be repeated; sets DATASETS.CLASS_MAP",
    )
    add("--resume", action="store_true", help="continue from the last checkpoint in OUTPUT_DIR, if there is one")
    add(
        "--num-gpus",
        type=int,
        default=1,
        metavar="N",
        help="number of GPUs on this machine, or of processes with MODEL.DEVICE cpu",
    )
    add("--num-machines", type=int, default=1, metavar="N")
    add("--machine-rank", type=int, default=0, metavar="N")
    add("--dist-url", default="auto", metavar="URL", help="tcp://host:port of machine 0, for multi-machine training")
    add("--version", action="version", version=f"detr2proj {__version__}")
    add("opts", nargs="*", metavar="KEY VALUE", help="config overrides, such as SOLVER.MAX_ITER 500")


def run_command(args: Namespace) -> None:
    from ... import api
    from ...engine.launch import Cluster

    if not (args.config_file or args.eval_only):
        raise UserError("Training requires --config-file.")
    flags = {"INPUT.TILE_SIZE": args.tile_size, "DATASETS.CLASS_MAP": args.class_map}
    disable_heap_trimming()
    (api.evaluate if args.eval_only else api.train)(
        args.config_file,
        train_data=args.train_data,
        val_data=args.val_data,
        opts=[*args.opts, *(item for pair in flags.items() if pair[1] is not None for item in pair)],
        resume=args.resume,
        cluster=Cluster(args.num_gpus, args.num_machines, args.machine_rank, args.dist_url),
        set_up_process=partial(_set_up_process, args.imports),
    )


def _set_up_process(module_names: list[str]) -> None:
    disable_heap_trimming()
    import_user_modules(module_names)
