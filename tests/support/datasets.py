"""Small datasets and dataset assertions."""

import numpy as np
import torch
from detectron2.structures import Boxes, BoxMode, Instances
from PIL import Image

from detr2proj.data.catalog import DataSource
from detr2proj.engine.evaluation.coco import DetrEvaluator


def score_ground_truth(dataset, output_directory, detected_slice=slice(None)):
    evaluator = DetrEvaluator(dataset, output_directory)
    evaluator.reset()
    for record in (dataset[index] for index in range(len(dataset))):
        boxes = torch.tensor([annotation["bbox"] for annotation in record["annotations"]]).reshape(-1, 4)
        instances = Instances(
            (record["height"], record["width"]),
            pred_boxes=Boxes(BoxMode.convert(boxes, BoxMode.XYWH_ABS, BoxMode.XYXY_ABS)),
            scores=torch.ones(len(boxes)),
            pred_classes=torch.tensor([annotation["category_id"] for annotation in record["annotations"]]),
        )
        evaluator.process([record], [{"instances": instances[detected_slice]}])
    return evaluator.evaluate()["bbox"]


DENSE_OBJECTS = [("wasp", 12 * (n % 15) + 3, 15 * (n // 15) + 2, 10, 11) for n in range(150)]
TRAIN_ANNOTATIONS = {
    "a café.jpg": [("bé e", 10, 20, 30, 40), ("no", 100.5, 50, 99.5, 110)],
    "b.1.PNG": [],
    "c.jpg": DENSE_OBJECTS,
}
VAL_ANNOTATIONS = {"d.jpg": [("wasp", 0, 0, 50, 60), ("no", 60, 70, 20, 10)]}


def export_dataset(write_split, root):
    write_split(root, "train", TRAIN_ANNOTATIONS)
    write_split(root, "valid", VAL_ANNOTATIONS)
    return str(root)


def assert_annotations_equal(dataset, objects_by_image):
    assert [file.split("/")[-1] for file in dataset.files] == list(objects_by_image)
    for index, objects in enumerate(objects_by_image.values()):
        annotations = dataset[index]["annotations"]
        assert [dataset.class_names[annotation["category_id"]] for annotation in annotations] == [
            name for name, *_ in objects
        ]
        np.testing.assert_allclose(
            [annotation["bbox"] for annotation in annotations], [box for _, *box in objects], atol=1e-9
        )


def open_dataset(name, role="train", hold_out=0.0, apply_exif=True, with_masks=False):
    return DataSource(str(name), apply_exif, with_masks).open_dataset(role, hold_out)


GRAYSCALE_PIXELS = np.arange(0, 240, 10, dtype=np.uint8).reshape(4, 6)


def save_with_exif_orientation(image, path, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    image.save(path, exif=exif)
