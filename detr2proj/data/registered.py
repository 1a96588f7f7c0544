"""Reads data sets registered with Detectron2."""

from pathlib import Path

from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import register_coco_instances, register_coco_panoptic, register_pascal_voc
from detectron2.structures import BoxMode
from detectron2.utils.file_io import PathManager

from ..errors import UserError
from .formats import coco, voc
from .formats.labels import Labels, report_parse_errors


def read_registered(name: str) -> Labels:
    module = getattr(DatasetCatalog[name], "__module__", "")
    if module == register_pascal_voc.__module__:  # Detectron2's loader fails on NumPy 2, and shifts corners by a pixel
        metadata = MetadataCatalog.get(name)
        return voc.read_listed_labels(
            Path(metadata.dirname, "ImageSets/Main", f"{metadata.split}.txt"), metadata.thing_classes
        )
    # The "_separated" panoptic data sets, which have `sem_seg_root`, list instances and keep their stuff apart.
    is_panoptic = module == register_coco_panoptic.__module__ and not MetadataCatalog.get(name).get("sem_seg_root")
    is_coco = is_panoptic or module == register_coco_instances.__module__
    return _read_coco_file(name) if is_coco else _read_records(name)


def _read_coco_file(name: str) -> Labels:
    """Reads the COCO file directly, because Detectron2's loader drops a box whose polygon is degenerate."""
    metadata = MetadataCatalog.get(name)
    path = Path(PathManager.get_local_path(str(metadata.get("panoptic_json") or metadata.json_file)))
    if not path.is_file():
        raise UserError(
            f"The data set '{name}' is missing: '{path}' does not exist. Set DETECTRON2_DATASETS to the directory "
            "that contains coco/, or pass another data set with --train-data and --val-data."
        )
    return coco.read_labels(path, [Path(metadata.image_root)], metadata.get("panoptic_root"))


def _read_records(name: str) -> Labels:
    try:
        records = DatasetCatalog.get(name)
    except OSError as error:
        raise UserError(f"The data set '{name}' cannot be read: {error}") from error
    metadata = MetadataCatalog.get(name)
    if not metadata.get("thing_classes"):
        raise UserError(f"The data set '{name}' has no class names. Set thing_classes in its MetadataCatalog entry.")
    id_by_label = {label: id_ for id_, label in metadata.get("thing_dataset_id_to_contiguous_id", {}).items()}
    categories = [
        {"id": id_by_label.get(label, label), "name": class_name}
        for label, class_name in enumerate(metadata.thing_classes)
    ]
    images = []
    annotations: list[dict[str, object]] = []
    for index, record in enumerate(records):
        with report_parse_errors(name, f"record {index}"):
            image_id, file = record.get("image_id", index), PathManager.get_local_path(str(record["file_name"]))
            images.append(dict(id=image_id, file_name=file, height=record.get("height"), width=record.get("width")))
            for annotation in record.get("annotations", ()):
                box = BoxMode.convert([float(x) for x in annotation["bbox"]], annotation["bbox_mode"], BoxMode.XYWH_ABS)
                fields = dict(
                    id=len(annotations) + 1, image_id=image_id, category_id=categories[annotation["category_id"]]["id"]
                )
                fields |= {key: annotation[key] for key in ("ignore", "difficult", "segmentation") if key in annotation}
                annotations.append(
                    dict(fields, bbox=box, area=annotation.get("area", 0), iscrowd=annotation.get("iscrowd", 0))
                )
    return coco.parse_contents(
        name, dict(info={}, categories=categories, images=images, annotations=annotations), [Path()]
    )
