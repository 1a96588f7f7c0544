"""Times the error analysis and the report for 5,000 images with 300 detections each, the size of COCO val2017."""

import json
import tempfile
import time
from pathlib import Path

import torch
from detectron2.structures import Boxes, Instances
from PIL import Image

from detr2proj import load_config
from detr2proj.data.catalog import DataSource
from detr2proj.engine.evaluation.coco import DetrEvaluator
from detr2proj.engine.report.writer import write_report

_IMAGE_COUNT, _OBJECT_COUNT, _DETECTION_COUNT, _CLASS_COUNT = 5000, 7, 300, 80


def main(directory: Path) -> None:
    torch.manual_seed(0)
    boxes = torch.rand(_IMAGE_COUNT, _OBJECT_COUNT, 4) * torch.tensor([400, 260, 200, 200]) + 10
    labels = torch.randint(_CLASS_COUNT, boxes.shape[:2])
    Image.new("RGB", (640, 480)).save(directory / "0.jpg")
    for index in range(1, _IMAGE_COUNT):
        (directory / f"{index}.jpg").hardlink_to(directory / "0.jpg")
    objects = enumerate(zip(boxes.view(-1, 4).tolist(), labels.flatten().tolist(), strict=True))
    contents = dict(
        images=[dict(id=index, file_name=f"{index}.jpg", height=480, width=640) for index in range(_IMAGE_COUNT)],
        annotations=[dict(id=i, image_id=i // _OBJECT_COUNT, bbox=box, category_id=id_) for i, (box, id_) in objects],
        categories=[dict(id=index, name=f"class {index}") for index in range(_CLASS_COUNT)],
    )
    (directory / "labels.json").write_text(json.dumps(contents))
    evaluator = DetrEvaluator(dataset := DataSource(str(directory / "labels.json")).open_dataset(), directory)
    evaluator.reset()
    for index in range(_IMAGE_COUNT):  # noisy copies of the objects, half of them with a random class
        rows = torch.randint(_OBJECT_COUNT, (_DETECTION_COUNT,))
        corner, size = (boxes[index, rows] + 10 * torch.randn(len(rows), 4)).abs().split(2, 1)
        classes = labels[index, rows].where(torch.rand(len(rows)) < 0.5, torch.randint(_CLASS_COUNT, rows.shape))
        fields = dict(pred_boxes=Boxes(torch.cat([corner, corner + size], 1)), scores=torch.rand(len(rows)))
        evaluator.process([dataset[index]], [{"instances": Instances((480, 640), **fields, pred_classes=classes)}])
    results, cfg = evaluator.evaluate(), load_config({}, ["MODEL.DETR.CLASS_NAMES", dataset.class_names])
    context = dict(weights="none", data="generated", images=len(dataset), training_images=0, learning_curves={})
    start = time.perf_counter()
    write_report(directory, cfg, results, evaluator.analyse_errors(), context)
    print(f"The report adds {time.perf_counter() - start:.1f} s.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
