"""Times loading and validating generated annotations at 10% and 100% of the size of COCO train2017."""

import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

MEASUREMENT_SCRIPT = """
import resource, sys, time
from detr2proj.data.catalog import DataSource
get_peak_gb = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
before, start = get_peak_gb(), time.perf_counter()
dataset = DataSource(sys.argv[1]).open_dataset()
seconds = time.perf_counter() - start
print(f"{len(dataset)} images, {len(dataset.boxes)} boxes: {seconds:.1f} s, {get_peak_gb() - before:.2f} GB")
"""


def write_dataset(directory: Path, image_count: int, box_count: int) -> None:
    (directory / "images").mkdir()
    for index in range(image_count):
        if index % 10_000 == 0:  # the others are hard links: same validation cost, no disk space
            Image.new("RGB", (640, 480)).save(source_path := directory / f"images/{index}.jpg")
        else:
            os.link(source_path, directory / f"images/{index}.jpg")
    with (directory / "train.json").open("w") as file:
        categories = [dict(id=id_, name=f"class {id_}") for id_ in range(80)]
        image_records = [dict(id=id_, file_name=f"{id_}.jpg", width=640, height=480) for id_ in range(image_count)]
        file.write(json.dumps(dict(categories=categories, images=image_records))[:-1] + ', "annotations": [')
        for id_ in range(box_count):
            box = [round(random.uniform(1, 240), 2) for _ in range(4)]
            ids = dict(id=id_, image_id=random.randrange(image_count), category_id=id_ % 80)
            file.write("," * bool(id_) + json.dumps(dict(ids, bbox=box, area=box[2] * box[3], iscrowd=0)))
        file.write("]}")


if __name__ == "__main__":
    for divisor in (10, 1):
        with tempfile.TemporaryDirectory() as temporary_directory:
            write_dataset(Path(temporary_directory), 118_000 // divisor, 860_000 // divisor)
            subprocess.run([sys.executable, "-c", MEASUREMENT_SCRIPT, f"{temporary_directory}/train.json"], check=True)
