"""Writes annotations in each tool's format. `objects_by_image` is {image name: [(class name, x, y, width, height)]}."""

import json
import zlib

from PIL import Image

WIDTH, HEIGHT = 200, 160
CLASSES = ["bé e", "no", "wasp"]


def _write_image(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    color = tuple(zlib.crc32(path.name.encode()).to_bytes(4)[:3])  # identical images would be deduplicated
    Image.new("RGB", (WIDTH, HEIGHT), color).save(path)


def _write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


def write_roboflow_coco(root, split, objects_by_image):
    categories = [dict(id=0, name="wasp", supercategory="none")]  # placeholder with a real class's name
    categories += [dict(id=id_, name=name, supercategory="wasp") for id_, name in enumerate(CLASSES, 1)]
    images, annotations = [], []
    for image_id, (name, objects) in enumerate(objects_by_image.items()):
        _write_image(root / split / name)
        images.append(dict(id=image_id, file_name=name, width=WIDTH, height=HEIGHT))
        for class_name, *box in objects:
            ids = dict(id=len(annotations), image_id=image_id, category_id=CLASSES.index(class_name) + 1)
            annotations.append(dict(ids, bbox=box))
    contents = dict(categories=categories, images=images, annotations=annotations)
    _write_text(root / split / "_annotations.coco.json", json.dumps(contents, indent=1, ensure_ascii=False))


def write_pascal_voc(root, split, objects_by_image):
    for name, objects in objects_by_image.items():
        _write_image(root / "JPEGImages" / name)
        lines = ['<?xml version="1.0"?>', "<annotation>", "<filename>stale.jpg</filename>"]
        lines.append(f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>")
        for class_name, x, y, w, h in objects:
            box = f"<bndbox><xmin>{x}</xmin><ymin>{y}</ymin><xmax>{x + w}</xmax><ymax>{y + h}</ymax></bndbox>"
            part = "<part><name>wing</name><bndbox><xmin>1</xmin></bndbox></part>"
            lines.append(f"<object>{part}<name>{class_name}</name>{box}</object>")
        _write_text(root / "Annotations" / f"{name[:-4]}.xml", "\n".join([*lines, "</annotation>"]))
    _write_text(
        root / "ImageSets/Main" / f"{split.removesuffix('id')}.txt", "\n".join(n[:-4] for n in objects_by_image)
    )


def write_yolo(root, split, objects_by_image):
    paths = "train: C:\\old\\train\\images\n" + ("val: ../valid/images\n" if split == "valid" else "")
    _write_text(root / "data.yaml", f"{paths}nc: 3\nnames: [{', '.join(CLASSES)}]\n")
    for name, objects in objects_by_image.items():
        _write_image(root / split / "images" / name)
        lines = [
            f"{CLASSES.index(class_name)} {(x + w / 2) / WIDTH} {(y + h / 2) / HEIGHT} {w / WIDTH} {h / HEIGHT}"
            for class_name, x, y, w, h in objects
        ]
        _write_text(root / split / "labels" / f"{name[:-4]}.txt", "\n".join(lines))


def write_labelme(root, split, objects_by_image):
    for name, objects in objects_by_image.items():
        _write_image(root / split / name)
        shapes = [
            dict(label=label, shape_type="rectangle", points=[[x + w, y], [x, y + h]]) for label, x, y, w, h in objects
        ]
        contents = dict(shapes=shapes, imagePath=f"..\\{name}", imageHeight=HEIGHT, imageWidth=WIDTH)
        _write_text(root / split / f"{name[:-4]}.json", json.dumps(contents, indent=1, ensure_ascii=False))


WRITERS = [write_roboflow_coco, write_pascal_voc, write_yolo, write_labelme]
