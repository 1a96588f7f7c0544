"""Train a small model, evaluate it, and draw its detections on validation images."""

from argparse import ArgumentParser, Namespace
from itertools import count
from pathlib import Path

from ..allocator import disable_heap_trimming

_SYNTHETIC_DATA_STEPS = 300
_MAX_OUTPUT_IMAGES = 12


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--task", choices=("box", "box3d"), default="box", help="ease_dino_tiny or ease_petr_tiny")
    parser.add_argument("--data", metavar="PATH", help="an export directory or a nuScenes root (default: generated)")


def run_command(args: Namespace) -> None:
    directory = next(path for number in count(1) if not (path := Path(f"output/demo_{number}")).exists())
    disable_heap_trimming()
    (_run_box_demo if args.task == "box" else _run_box3d_demo)(args.data, directory)
    print(f"\nWrote model_final.pth, inference/report.html and pictures/ to {directory}/")


def _run_box_demo(data: str | Path | None, directory: Path) -> None:
    from PIL import Image

    from ...api import train
    from ...data.catalog import DataSource
    from ...data.images import read_image
    from ...data.synthetic import write_shapes
    from ...inference.predictor import Predictor
    from ...visualization.detections import draw_detections

    opts = ["OUTPUT_DIR", str(directory)]
    if data is None:
        data = directory / "data"
        write_shapes(data / "train.json", count=400, seed=0)
        write_shapes(data / "val.json", count=50, seed=1)
        opts += ["SOLVER.MAX_ITER", str(_SYNTHETIC_DATA_STEPS)]
    predictor = Predictor(train("ease_dino_tiny", train_data=data, opts=opts).checkpoint_path)
    (directory / "pictures").mkdir()
    validation_dataset = DataSource(str(data)).open_dataset("val", predictor.cfg.DATASETS.HOLD_OUT)
    for number, file in enumerate(validation_dataset.files[:_MAX_OUTPUT_IMAGES], 1):
        pixels, _ = read_image(file, shrink_to=1000)
        annotated_pixels = draw_detections(pixels, predictor(pixels), predictor.class_names)
        Image.fromarray(annotated_pixels).save(
            directory / "pictures" / f"{number:02}_{Path(file).stem}.jpg", quality=90
        )


def _run_box3d_demo(data: str | Path | None, directory: Path) -> None:
    from ...api import train
    from ...data.multi_view.nuscenes import NuScenesSource
    from ...data.multi_view.synthetic import write_scenes
    from ...inference.predictor import Predictor
    from ...visualization.scenes import read_views, write_scene

    data = data or write_scenes(directory / "data", train_count=1000, val_count=50)
    predictor = Predictor(train("ease_petr_tiny", train_data=data, opts=["OUTPUT_DIR", str(directory)]).checkpoint_path)
    dataset = NuScenesSource(str(data)).open_dataset("val", predictor.cfg.DATASETS.HOLD_OUT)
    for record in (dataset[index] for index in range(min(len(dataset), _MAX_OUTPUT_IMAGES))):
        instances = predictor(views := read_views(record), one_label=True, cameras=record["lidar_to_image"])
        write_scene(record, views, instances, predictor.class_names, directory / "pictures")
