"""Validate a data set, print its statistics, and draw a grid of annotated samples."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ...errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("path", help="an export directory or an annotation file")
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("output/check_data"),
        metavar="DIR",
        help="output directory for the sample grids",
    )
    parser.add_argument(
        "--ignore-exif", action="store_true", help="ignore EXIF orientation, like INPUT.APPLY_EXIF False"
    )


def run_command(args: Namespace) -> None:
    from ...data.catalog import DataSource
    from ...data.dataset import DetectionDataset
    from ...data.inventory import decode_images, describe_unused_files
    from ...data.multi_view.tables import list_table_directories
    from ...data.splits import find_shared_images
    from ...data.summary import format_summary
    from ...outputs import find_unused_paths
    from ...visualization.samples import draw_samples

    if list_table_directories(Path(args.path).expanduser()):
        return _check_scenes(args)
    source, failure_count = DataSource(args.path, not args.ignore_exif), 0
    mask_source = DataSource(args.path, not args.ignore_exif, with_masks=True)
    datasets: dict[str, DetectionDataset] = {}
    for split in sorted(source.splits, key=("train", "all", "val", "test").index):
        dataset = source.open_split(split).drop_repeated_objects()
        try:
            masked_dataset = mask_source.open_split(split).drop_repeated_objects()
            masked_dataset.check_masks(len(masked_dataset))
            mask_status = f"{len(masked_dataset.boxes)} objects have masks."
        except UserError as error:
            masked_dataset, mask_status = dataset, f"Not usable for segmentation: {error}"
        errors, multi_page_files = decode_images(dataset)
        problems = {"multi-page images, of which only the first page is used": len(multi_page_files)}
        for other_split, other_dataset in datasets.items():
            shared_count = int(find_shared_images(dataset, other_dataset.fingerprints).sum())
            problems[f"images that are also in '{other_split}', or are copies of images there"] = shared_count
        datasets[split], failure_count = masked_dataset, failure_count + len(errors)
        print(f"{source.format_name}, {split}: {format_summary(dataset, problems, errors)}\n\n{mask_status}\n")
        if not errors:
            (figure_path,) = find_unused_paths(args.output / f"samples_{split}.png", ".png")
            draw_samples(masked_dataset, f"{args.path} ({split})", not args.ignore_exif).savefig(figure_path)
            print(f"Wrote the sample grid to {figure_path}\n")
    if (root := Path(args.path).expanduser()).is_dir() and (lines := describe_unused_files(root, [*datasets.values()])):
        print("Unused files:", *lines, sep="\n  ", end="\n\n")
    if "val" not in source.splits:
        print("There is no validation split. Without --val-data, training holds out about 20% of the images.")
    if failure_count:
        raise UserError(f"{failure_count} image(s) cannot be decoded, and would stop training. They are listed above.")


def _check_scenes(args: Namespace) -> None:
    """Prints the class counts of each split of a nuScenes root, and draws the labels of its first sample."""
    from tabulate import tabulate

    from ...data.multi_view.nuscenes import NuScenesSource
    from ...outputs import find_unused_paths
    from ...visualization.scenes import draw_scene, read_views

    source = NuScenesSource(args.path)
    for split, scene_names in source.splits.items():
        record = (dataset := source.open_scenes(scene_names, split))[0]
        rows = [(name, (dataset.labels == label).sum()) for label, name in enumerate(dataset.class_names)]
        print(
            f"nuScenes, {split}: {len(scene_names)} scenes, {len(dataset)} samples.\n\n"
            f"{tabulate(rows, ('class', 'objects'))}\n"
        )
        (path,) = find_unused_paths(args.output / f"samples_{split}.png", ".png")
        draw_scene(
            read_views(record), record["lidar_to_image"], record["boxes3d"], record["labels"], dataset.class_names
        ).savefig(path)
        print(f"Wrote the first sample to {path}\n")
