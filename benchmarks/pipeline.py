"""Times start-up, data loading and end-to-end evaluation, with pretrained DETR weights.

Each job runs in a new process and uses the public interface of its library.
"""

import argparse
import contextlib
import io
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

HUB_MODEL_ID = "facebook/detr-resnet-50"


def _list_images(annotation_path: Path) -> list[tuple[int, Path]]:
    return [
        (image["id"], annotation_path.parent / "images" / image["file_name"])
        for image in json.loads(annotation_path.read_bytes())["images"]
    ]


def _detect_with_transformers(images: list[tuple[int, Path]]) -> list[dict[str, Any]]:
    import torch
    from PIL import Image
    from transformers import DetrForObjectDetection, DetrImageProcessorPil

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model: Any = DetrForObjectDetection.from_pretrained(HUB_MODEL_ID)
    processor, detections = DetrImageProcessorPil.from_pretrained(HUB_MODEL_ID), []
    model.to(device).requires_grad_(False)
    for image_id, path in images:
        image = Image.open(path).convert("RGB")
        output = model(**processor(image, return_tensors="pt").to(device))
        (result,) = processor.post_process_object_detection(output, 0.0, [image.size[::-1]])
        for score, label, (x1, y1, x2, y2) in zip(
            *(result[k].tolist() for k in ("scores", "labels", "boxes")), strict=True
        ):
            detections.append(dict(image_id=image_id, category_id=label, score=score, bbox=[x1, y1, x2 - x1, y2 - y1]))
    return detections


def run_first_prediction(annotation_path: Path) -> str:
    from detr2proj import Predictor

    return f"{len(Predictor(f'hf://{HUB_MODEL_ID}')(_list_images(annotation_path)[0][1], threshold=0))} detections"


def run_transformers_first_prediction(annotation_path: Path) -> str:
    return f"{len(_detect_with_transformers(_list_images(annotation_path)[:1]))} detections"


def run_evaluation(annotation_path: Path, precision: str = "float32") -> str:
    with tempfile.TemporaryDirectory() as output:
        command = [sys.executable, "-m", "detr2proj", "train", "--config-file=detr_r50", "--eval-only"]
        opts = ["MODEL.WEIGHTS", f"hf://{HUB_MODEL_ID}", "MODEL.PRECISION", precision, "OUTPUT_DIR", output]
        log = subprocess.check_output([*command, f"--val-data={annotation_path}", *opts], text=True)
    seconds = float(log.split("pure compute time")[1].split("(")[1].split()[0])
    return f"{float(log.split('copypaste: ')[-1].split(',')[0]):.2f} AP, {seconds:.3f} s of compute per image"


def run_bfloat16_evaluation(annotation_path: Path) -> str:
    import torch

    from detr2proj.ops.linear import CPU_HAS_BFLOAT16

    return (
        run_evaluation(annotation_path, "bfloat16")
        if CPU_HAS_BFLOAT16 or torch.cuda.is_available()
        else "not on this processor"
    )


def _compute_average_precision(annotation_path: Path, detections: list[dict[str, Any]]) -> str:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    ground_truth = COCO(annotation_path)
    evaluator = COCOeval(ground_truth, ground_truth.loadRes(detections), "bbox")
    for stage in (evaluator.evaluate, evaluator.accumulate, evaluator.summarize):
        stage()
    return f"{100 * evaluator.stats[0]:.2f} AP"


def run_transformers_evaluation(annotation_path: Path) -> str:
    return _compute_average_precision(annotation_path, _detect_with_transformers(_list_images(annotation_path)))


def run_onnx_evaluation(annotation_path: Path) -> str:
    """Runs the code that docs/deploying.md shows, for each image."""
    from detr2proj.cli import main as detr2proj
    from detr2proj.modeling.classes import COCO_CLASSES

    documentation = (Path(__file__).parent.parent / "docs" / "deploying.md").read_text()
    setup_code, marker, inference_code = documentation.split("```python")[-1].split("```")[0].partition("photo = ")
    images, ids, detections = _list_images(annotation_path.absolute()), list(COCO_CLASSES), []
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        detr2proj(["export", f"--weights=hf://{HUB_MODEL_ID}", "--output=model.onnx"])
        namespace: dict[str, Any] = {}
        exec(setup_code, namespace)
        for image_id, path in images:
            exec(marker + inference_code.replace('"photo.jpg"', "path"), namespace := namespace | {"path": path})
            for (x1, y1, x2, y2), score, index in zip(
                *(namespace[k] for k in ("boxes", "scores", "classes")), strict=True
            ):
                box = [x1, y1, x2 - x1, y2 - y1]
                detections.append(dict(image_id=image_id, category_id=ids[index], score=score, bbox=box))
    return _compute_average_precision(annotation_path, detections)


def measure_loader_throughput(annotation_path: Path) -> str:
    from detr2proj import load_config
    from detr2proj.config_loader import CONFIGS
    from detr2proj.data.catalog import DataSource
    from detr2proj.data.loader import build_train_loader
    from detr2proj.modeling import TASK

    cfg = load_config(CONFIGS / "detr_r50.yaml", ["SEED", 0, "SOLVER.MAX_ITER", 4, "DATALOADER.NUM_WORKERS", 0])
    dataset = DataSource(str(annotation_path)).open_dataset()
    cfg.MODEL.DETR.CLASS_NAMES = dataset.class_names
    start = time.perf_counter()
    image_count = sum(
        len(batch.images) for step in build_train_loader(cfg, [dataset], TASK.build(cfg)) for batch in step
    )
    return f"{image_count / (time.perf_counter() - start):.0f} images/s per worker"


def measure_transformers_loader_throughput(annotation_path: Path) -> str:
    """The transformers processor resizes and normalises. It applies no augmentation and receives no boxes."""
    from PIL import Image
    from transformers import DetrImageProcessor

    processor, images = (
        DetrImageProcessor.from_pretrained(HUB_MODEL_ID, size=dict(shortest_edge=640, longest_edge=1333)),
        _list_images(annotation_path),
    )
    start = time.perf_counter()
    for _, path in images:
        processor(Image.open(path).convert("RGB"), return_tensors="pt")
    return f"{len(images) / (time.perf_counter() - start):.0f} images/s per worker"


JOBS: list[tuple[str, Any]] = [  # (row label, function)
    ("our first result", run_first_prediction),
    ("peer first result", run_transformers_first_prediction),
    ("our training loader", measure_loader_throughput),
    ("peer training loader", measure_transformers_loader_throughput),
    ("our evaluation", run_evaluation),
    ("our evaluation in bfloat16", run_bfloat16_evaluation),
    ("peer evaluation", run_transformers_evaluation),
    ("our export and evaluation in onnx runtime", run_onnx_evaluation),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", type=Path, help="a COCO JSON file with COCO's classes, and images/ in the same directory"
    )
    parser.add_argument("--job", type=int, help="run only the job with this 0-based index")
    args = parser.parse_args()
    if args.job is not None:
        with contextlib.redirect_stdout(io.StringIO()):
            _, run_job = JOBS[args.job]
            result = run_job(args.data)
        print(result)
        return
    print("| Job | Whole process | Result |\n|---|---|---|")
    for index, (label, _) in enumerate(JOBS):
        start = time.perf_counter()
        result = subprocess.check_output([sys.executable, __file__, str(args.data), f"--job={index}"], text=True)
        print(f"| {label} | {time.perf_counter() - start:.1f} s | {result.strip()} |", flush=True)


if __name__ == "__main__":
    main()
