"""The worker process for one implementation in a benchmark: `sides.py SIDE CONFIG TASK DEVICE PRECISION`.

For each stdin line "batch height width", runs one round of TASK and prints the seconds and the peak bytes.
"""

import resource
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

from detr2proj.cli.allocator import disable_heap_trimming

if __name__ == "__main__" and sys.argv[1].endswith("+allocator"):  # as the CLI does, before importing torch
    disable_heap_trimming()

import torch

WorkloadFactory = Callable[[torch.Tensor], Callable[[], Any]]  # uint8 images [B, 3, height, width] -> workload

OBJECTS_PER_IMAGE = 7  # the COCO mean
PANOPTIC_QUERY_COUNT, PANOPTIC_THRESHOLD = 20, 0.85
GPU_REPEATS = 5  # per round, since an idle GPU lowers its clock frequency between rounds
TRANSFORMERS_MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "detr_r50": ("Detr", {}),
    "conditional_detr_r50": ("ConditionalDetr", {}),
    "deformable_detr_r50_two_stage": ("DeformableDetr", {"two_stage": True, "with_box_refine": True}),
    "rtdetr_v2_s": ("RTDetrV2", {"encoder_in_channels": [128, 256, 512], "hidden_expansion": 0.5, "decoder_layers": 3}),
    "dfine_s": (
        "DFine",
        {"encoder_in_channels": [256, 512, 1024], "hidden_expansion": 0.5, "depth_mult": 0.34, "decoder_layers": 3}
        | {"decoder_n_points": [3, 6, 3]},
    ),
    "rf_detr_s": ("RfDetr", {"decoder_n_points": 2, "dropout": 0.0}),
}
TRANSFORMERS_BACKBONES: dict[str, tuple[str, dict[str, Any]]] = {
    "rtdetr_v2_s": (
        "RTDetrResNet",
        {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic", "out_indices": [2, 3, 4]},
    ),
    "dfine_s": (
        "HGNetV2",
        {"stem_channels": [3, 16, 16], "hidden_sizes": [64, 256, 512, 1024], "out_indices": [2, 3, 4]}
        | {"stage_in_channels": [16, 64, 256, 512], "stage_mid_channels": [16, 32, 64, 128]}
        | {"stage_out_channels": [64, 256, 512, 1024], "stage_num_blocks": [1, 1, 2, 1]}
        | {"stage_numb_of_layers": [3] * 4, "use_learnable_affine_block": True},
    ),
    "rf_detr_s": (
        "RfDetrDinov2",
        {"hidden_size": 384, "num_attention_heads": 6, "patch_size": 16, "image_size": 512, "num_windows": 2}
        | {"out_indices": [3, 6, 9, 12]},
    ),
}


def _generate_objects() -> tuple[torch.Tensor, torch.Tensor]:
    return torch.randint(80, (OBJECTS_PER_IMAGE,)), torch.cat(
        [0.3 + 0.4 * torch.rand(OBJECTS_PER_IMAGE, 2), 0.4 * torch.rand(OBJECTS_PER_IMAGE, 2)], 1
    )


def create_records(images: torch.Tensor, with_masks: bool = False) -> list[dict[str, Any]]:
    from detectron2.structures import BitMasks, Boxes, Instances

    from detr2proj.core.boxes import convert_to_corners

    size, records = images.shape[2:], []
    for image in images:
        labels, boxes = _generate_objects()
        corners = Boxes(convert_to_corners(boxes) * torch.tensor(size[::-1]).tile(2))
        records.append({"image": image, "instances": Instances(size, gt_boxes=corners, gt_classes=labels)})
        if with_masks:
            left, top, right, bottom = corners.tensor.T[..., None, None]
            y, x = torch.arange(size[0])[:, None], torch.arange(size[1])
            records[-1]["instances"].gt_masks = BitMasks((left < x) & (x < right) & (top < y) & (y < bottom))
    return records


def _force_confident_queries(class_head: torch.nn.Module) -> None:
    """Makes exactly `PANOPTIC_QUERY_COUNT` queries confident of a thing class, whatever the weights."""

    def replace_logits(_: Any, __: Any, logits: torch.Tensor) -> torch.Tensor:
        logits = torch.full_like(logits, -10)
        logits[..., :PANOPTIC_QUERY_COUNT, 1] = 10
        return logits

    class_head.register_forward_hook(replace_logits)


def _run_optimiser_step(model: torch.nn.Module, optimizer: torch.optim.Optimizer, loss: torch.Tensor) -> None:
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=True)
    optimizer.step()
    optimizer.zero_grad()


def build_detr2proj_workload(side: str, config: str, task: str, device: str, precision: str) -> WorkloadFactory:
    import tempfile

    from detectron2.modeling import build_model

    from detr2proj import DetrCheckpointer, Predictor, load_config
    from detr2proj.config_loader import CONFIGS
    from detr2proj.engine.solver import build_optimizer

    name, *opts = config.split()
    cfg = load_config(CONFIGS / f"{name}.yaml", ["MODEL.DEVICE", device, "MODEL.PRECISION", precision, *opts])
    model = build_model(cfg).train(task == "train")
    if name not in TRANSFORMERS_BACKBONES:  # the real-time models stay finite with random weights
        DetrCheckpointer(model, cfg).load_initial_weights(cfg.MODEL.WEIGHTS)
    optimizer = build_optimizer(cfg, model)
    if side == "predictor" or task == "panoptic":
        with tempfile.TemporaryDirectory() as cfg.OUTPUT_DIR:
            DetrCheckpointer(model, cfg).save("model")
            del model, optimizer
            predictor = Predictor(
                f"{cfg.OUTPUT_DIR}/model.pth", opts=["MODEL.DEVICE", device, "INPUT.MIN_SIZE_TEST", 0]
            )
        threshold = PANOPTIC_THRESHOLD if task == "panoptic" else 0.5
        if task == "panoptic":
            _force_confident_queries(predictor.model.transformer.decoder.heads.classes[0])
        return lambda images: lambda: [predictor.predict(image.permute(1, 2, 0).numpy(), threshold) for image in images]

    def prepare_workload(images: torch.Tensor) -> Callable[[], Any]:
        batch = create_records(images, with_masks=cfg.MODEL.DETR.MASK_HEAD != "none")
        if task == "train":
            return lambda: _run_optimiser_step(model, optimizer, torch.stack([*model(batch).values()]).sum())
        return lambda: model(batch)

    return prepare_workload


def build_transformers_workload(side: str, config: str, task: str, device: str, precision: str) -> WorkloadFactory:
    import transformers

    if task == "panoptic":
        return _build_transformers_panoptic_workload(device)
    family, options = TRANSFORMERS_MODELS[config]
    if config in TRANSFORMERS_BACKBONES:
        backbone, backbone_options = TRANSFORMERS_BACKBONES[config]
        options = options | {"backbone_config": getattr(transformers, f"{backbone}Config")(**backbone_options)}
    class_count = 80 if family in ("RTDetrV2", "DFine") else 91
    settings = getattr(transformers, f"{family}Config")(
        num_labels=class_count, auxiliary_loss=task == "train", **options
    )
    model = getattr(transformers, f"{family}ForObjectDetection")(settings).to(device).train(task == "train")
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-5, fused=True)
    if side.endswith("+compile"):  # with CUDA graphs; its loss calls SciPy and stays eager
        model.model.compile(mode="reduce-overhead", dynamic=False)
    forward = torch.autocast(device, getattr(torch, precision), enabled=precision != "float32")(model.__call__)

    def prepare_workload(images: torch.Tensor) -> Callable[[], Any]:
        pixels = ((images - 114.0) / 58).contiguous().to(device)
        objects = [_generate_objects() for _ in images]
        labels = [{"class_labels": classes.to(device), "boxes": boxes.to(device)} for classes, boxes in objects]
        if task == "train":
            return lambda: _run_optimiser_step(model, optimizer, forward(pixels, labels=labels).loss)
        return lambda: forward(pixels)

    return prepare_workload


def _build_transformers_panoptic_workload(device: str) -> WorkloadFactory:
    from transformers import DetrConfig, DetrForSegmentation, DetrImageProcessor

    model: Any = DetrForSegmentation(DetrConfig(id2label={index: str(index) for index in range(250)}))
    model.to(device).eval()
    _force_confident_queries(model.detr.class_labels_classifier)
    post_process = DetrImageProcessor().post_process_panoptic_segmentation

    def prepare_workload(images: torch.Tensor) -> Callable[[], Any]:
        pixels, sizes = (
            ((images - 114.0) / 58).contiguous().to(device),
            [(images.shape[2], images.shape[3])] * len(images),
        )
        return lambda: post_process(model(pixels), PANOPTIC_THRESHOLD, label_ids_to_fuse=set(), target_sizes=sizes)

    return prepare_workload


def _measure_seconds(workload: Callable[[], Any], device: str) -> float:
    synchronize = getattr(torch, device).synchronize
    synchronize()
    start = time.perf_counter()
    workload()
    synchronize()
    return time.perf_counter() - start


def main(side: str, config: str, task: str, device: str, precision: str) -> None:
    torch.manual_seed(0)
    prepare_workload = (build_transformers_workload if side.startswith("transformers") else build_detr2proj_workload)(
        side, config, task, device, precision
    )
    torch.set_grad_enabled(task == "train")
    if side.startswith("explicit"):  # forces PyTorch to materialise the attention weights, also on the CPU
        torch.backends.cuda.enable_flash_sdp(False)
        torch.backends.cuda.enable_mem_efficient_sdp(False)
        torch.backends.cuda.enable_cudnn_sdp(False)
    for line in sys.stdin:
        batch_size, height, width = map(int, line.split())
        workload = prepare_workload(
            torch.randint(256, (batch_size, height, width, 3), dtype=torch.uint8).permute(0, 3, 1, 2)
        )
        seconds = statistics.median(
            _measure_seconds(workload, device) for _ in range(GPU_REPEATS if device == "cuda" else 1)
        )
        peak_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print("result", seconds, torch.cuda.max_memory_allocated() if device == "cuda" else peak_rss, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
