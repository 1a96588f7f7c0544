"""The classes of COCO and nuScenes, and the mapping from classes to channels of the class head."""

from collections.abc import Mapping
from typing import Any

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets.builtin_meta import COCO_CATEGORIES

from .registry import CLASS_LOSS

COCO_CLASSES: dict[int, str] = {row["id"]: row["name"] for row in COCO_CATEGORIES if row["isthing"]}
COCO_PANOPTIC_CLASSES: dict[int, str] = {row["id"]: row["name"] for row in COCO_CATEGORIES}
NUSCENES_CLASSES = [  # in PETR's order
    *("car", "truck", "construction_vehicle", "bus", "trailer"),
    *("barrier", "motorcycle", "bicycle", "pedestrian", "traffic_cone"),
]
_PANOPTIC_CHANNEL_COUNT = 250  # the channel count of DETR's panoptic head, although the largest id is 200


def list_class_channels(num_classes: int, settings: Mapping[str, Any]) -> list[int]:
    """Returns each class's channel, given the `settings` under MODEL.DETR. Official heads are indexed by COCO id."""
    for key, classes in (("COCO_CHANNELS", COCO_CLASSES), ("COCO_PANOPTIC_CHANNELS", COCO_PANOPTIC_CLASSES)):
        if settings.get(key) and num_classes == len(classes):
            return list(classes)
    return list(range(num_classes))


def count_foreground_channels(cfg: CfgNode) -> int:
    channels = list_class_channels(cfg.MODEL.DETR.NUM_CLASSES, cfg.MODEL.DETR)
    return _PANOPTIC_CHANNEL_COUNT if channels == list(COCO_PANOPTIC_CLASSES) else channels[-1] + 1


def list_stuff_flags(cfg: CfgNode) -> tuple[bool, ...]:
    """Returns whether each class is stuff. Without class names, 133 classes are assumed to be COCO's."""
    detr = cfg.MODEL.DETR
    if not detr.CLASS_NAMES and len(COCO_PANOPTIC_CLASSES) == detr.NUM_CLASSES:
        return tuple(id_ not in COCO_CLASSES for id_ in COCO_PANOPTIC_CLASSES)
    return tuple(name in detr.STUFF_CLASSES for name in detr.CLASS_NAMES or range(detr.NUM_CLASSES))


def count_head_channels(cfg: CfgNode) -> int:
    return count_foreground_channels(cfg) + CLASS_LOSS.build(cfg).has_background


def register_class_names(cfg: CfgNode) -> None:
    """Registers the class names under each DATASETS.TEST entry, where DefaultPredictor and Visualizer read them."""
    for name in cfg.DATASETS.TEST:
        if cfg.MODEL.DETR.CLASS_NAMES and name not in DatasetCatalog:
            MetadataCatalog.pop(name, None)
            names = list(cfg.MODEL.DETR.CLASS_NAMES)  # things and stuff share one index range
            MetadataCatalog.get(name).set(thing_classes=names, stuff_classes=names)
