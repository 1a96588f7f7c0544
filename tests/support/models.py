"""Small models and inputs that many tests share."""

from pathlib import Path

import torch
from detectron2.modeling import build_model
from detectron2.structures import BitMasks, Boxes, Instances

from detr2proj import load_config
from detr2proj.core.boxes import SigmoidBoxCoder, convert_to_corners
from detr2proj.modeling.tasks.box import BoxTask
from detr2proj.modeling.tasks.collate import pad_targets

ROOT = Path(__file__).parents[2]
CONFIG_NAMES = sorted(path.stem for path in (ROOT / "configs").glob("*.yaml") if path.stem != "base_r50")
IMAGE_CONFIGS = [name for name in CONFIG_NAMES if "petr" not in name]  # the others need several views
REPRESENTATIVE_CONFIGS = [
    "detr_r50",
    "conditional_detr_r50",
    "anchor_detr_r50",
    "ease_h_detr_r50",
    "ease_dino_r50",
    "stable_dino_r50",
]
REALTIME_CONFIGS = ["rtdetr_v2_s", "dfine_s", "rf_detr_s"]
# These differ from another config only in the size of their backbone and the number of layers.
SIZE_VARIANTS = [name for name in CONFIG_NAMES if name.endswith(("_n", "_m", "_l")) and "swin" not in name] + [
    "finetune_gpu"
]
MASK_CONFIGS = ["detr_r50_panoptic", "mask_dino_r50_instance", "ease_mask_dino_tiny"]

# Overrides that reduce the training step time of any config to tens of milliseconds.
SMALL_MODEL_OPTS = """
    MODEL.DEVICE cpu  MODEL.RESNETS.DEPTH 18  MODEL.RESNETS.RES2_OUT_CHANNELS 64
    MODEL.DETR.HIDDEN_DIM 64  MODEL.DETR.NUM_HEADS 2  MODEL.DETR.FEED_FORWARD_DIM 64
    MODEL.VIT.DIM 24  MODEL.DETR.HYBRID.DIM 32  MODEL.DETR.HYBRID.FUSION_WIDTH 16  MODEL.DETR.HYBRID.FUSION_DEPTH 1
    MODEL.RESNETS.DEFORM_ON_PER_STAGE [False,False,False,False]  INPUT.VIEWS.SIZE (32,64)
    MODEL.DETR.MASKS.NUM_POINTS 64  INPUT.LARGE_SCALE_JITTER.SIZE 96
    MODEL.DETR.ENCODER.NUM_LAYERS 1  MODEL.DETR.DECODER.NUM_LAYERS 3  MODEL.DETR.QUERIES.NUM 12
""".split()  # noqa: SIM905


def get_config_path(name):
    return ROOT / "configs" / f"{name}.yaml"


def build_detr_opts(settings):
    """{"A.B": 1} -> ["MODEL.DETR.A.B", 1]."""
    return [item for key, value in (settings or {}).items() for item in (f"MODEL.DETR.{key}", value)]


def build_small_config(name, settings=None):
    return load_config(
        get_config_path(name), [*SMALL_MODEL_OPTS, "MODEL.DETR.NUM_CLASSES", 5, *build_detr_opts(settings)]
    )


def build_small_model(name, settings=None):
    torch.manual_seed(0)
    return build_model(build_small_config(name, settings))


def perturb_parameters(module, scale=0.05):
    """Adds Gaussian noise with standard deviation `scale`, since zero-initialised parameters mask many bugs."""
    for parameter in module.parameters():
        parameter.data += scale * torch.randn_like(parameter)
    return module


def generate_images(sizes=((96, 128), (110, 80))):
    return [torch.randint(256, (3, *size), dtype=torch.uint8) for size in sizes]


def generate_objects(count, class_count=5):
    return torch.randint(class_count, (count,)), torch.cat(
        [0.3 + 0.4 * torch.rand(count, 2), 0.1 + 0.2 * torch.rand(count, 2)], 1
    )


def generate_targets(counts):
    return pad_targets(*zip(*map(generate_objects, counts), strict=True))


def build_single_target(label, box):
    return pad_targets([torch.tensor([label])], [torch.tensor([box])])


def unpad_targets(targets):
    """Returns (labels, boxes) per image, without padding."""
    return [(labels[:count], boxes[:count]) for labels, boxes, count in zip(*targets[:3], strict=True)]


def generate_records(counts=(2, 3), sizes=((96, 128), (110, 80))):
    batch = []
    for image, (height, width), count in zip(generate_images(sizes), sizes, counts, strict=True):
        labels, boxes = generate_objects(count)
        boxes = Boxes(convert_to_corners(boxes) * torch.tensor([width, height] * 2))
        left, top, right, bottom = boxes.tensor.T[..., None, None]
        y, x = torch.arange(height)[:, None] + 0.5, torch.arange(width) + 0.5
        masks = BitMasks((left < x) & (x < right) & (top < y) & (y < bottom))
        instances = Instances((height, width), gt_boxes=boxes, gt_classes=labels, gt_masks=masks)
        batch.append({"image": image, "instances": instances})
    return batch


def get_trainable_parameters(model):
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def build_official_opts(case):
    return build_detr_opts({"QUERIES.NUM": 40, "ONE_TO_MANY.NUM": 80 if case.startswith("h_") else 0})


def collate_records(records, buckets=None):
    return BoxTask(SigmoidBoxCoder()).collate_records(records, buckets)
