"""Masks in every annotation format, and their augmentation."""

import base64
import io
import json

import numpy as np
import pytest
from detectron2.data.datasets import register_coco_panoptic
from PIL import Image
from pycocotools import mask as coco_mask

from detr2proj import UserError, load_config
from detr2proj.cli import main
from detr2proj.data import DetrDatasetMapper
from detr2proj.data.mask_validation import _decompress_counts
from detr2proj.data.masks import encode_bitmap, encode_masks
from detr2proj.engine.resume import compute_data_checksum
from tests.support import exports
from tests.support.datasets import open_dataset
from tests.support.panoptic import create_segment_masks, write_panoptic_dataset

POLYGON = [20, 30, 120, 30, 120, 60, 60, 60, 60, 130, 20, 130]  # an L
EXPECTED = np.zeros((exports.HEIGHT, exports.WIDTH), bool)
EXPECTED[30:60, 20:120] = EXPECTED[30:130, 20:60] = True
OBJECTS = {"a.png": [("wasp", 20, 30, 100, 100)]}


def read_masks(path):
    return [coco_mask.decode(rle).astype(bool) for rle in encode_masks(open_dataset(path, with_masks=True)[0])]


def list_run_lengths(mask):
    return np.diff(np.flatnonzero(np.diff(mask.ravel("F"), prepend=False)), prepend=0, append=mask.size).tolist()


def write_coco(root, *segmentations):
    exports.write_roboflow_coco(root, "train", {"a.png": OBJECTS["a.png"] * len(segmentations)})
    contents = json.loads((path := root / "train/_annotations.coco.json").read_text())
    for annotation, segmentation in zip(contents["annotations"], segmentations, strict=True):
        annotation["segmentation"] = segmentation
    path.write_text(json.dumps(contents))
    return root


@pytest.mark.parametrize(
    "segmentation",
    [
        [POLYGON],
        POLYGON,
        np.reshape(POLYGON, (-1, 2)).tolist(),
        [[20, 30, 120, 30, 120, 60, 20, 60], [1, 2, 3, 4], [20, 30, 60, 30, 60, 130, 20, 130]],
        encode_bitmap(EXPECTED),
        {"size": [160, 200], "counts": list_run_lengths(EXPECTED)},
    ],
    ids=["polygon", "flat_list", "point_pairs", "overlapping_parts", "compressed_rle", "run_lengths"],
)
def test_coco_encodings_give_same_mask(segmentation, tmp_path):
    assert np.array_equal(read_masks(write_coco(tmp_path, segmentation)), [EXPECTED])


@pytest.mark.parametrize("density", [0, 0.001, 0.5, 0.999, 1])
def test_decompressed_counts_equal_run_lengths(density):
    mask = np.random.default_rng(0).random((300, 200)) < density
    assert _decompress_counts(encode_bitmap(mask)["counts"]) == list_run_lengths(mask)


def test_yolo_polygon_gives_mask(tmp_path):
    exports.write_yolo(tmp_path, "train", OBJECTS)
    (tmp_path / "train/labels/a.txt").write_text(" ".join(map(str, [2, *np.divide(POLYGON, [200, 160] * 6)])))
    assert np.array_equal(read_masks(tmp_path), [EXPECTED])


def test_labelme_shapes_give_masks(tmp_path):
    exports.write_labelme(tmp_path, "train", OBJECTS)
    Image.fromarray(EXPECTED[30:130, 20:120]).save(png := io.BytesIO(), "PNG")
    shapes = [
        dict(label="a", points=np.reshape(POLYGON, (-1, 2)).tolist()),
        dict(
            label="b", shape_type="mask", points=[[20, 30], [119, 129]], mask=base64.b64encode(png.getvalue()).decode()
        ),
        dict(label="c", shape_type="rectangle", points=[[120, 60], [20, 30]], group_id=1),
        dict(label="c", shape_type="rectangle", points=[[20, 30], [60, 130]], group_id=1),
        dict(label="d", shape_type="circle", points=[[100, 80], [130, 120]]),
    ]
    (tmp_path / "train/a.json").write_text(json.dumps(dict(shapes=shapes, imagePath="a.png")))
    *masks, circle = read_masks(tmp_path)
    assert np.array_equal(masks, [EXPECTED] * 3) and circle.sum() == pytest.approx(np.pi * 50**2, rel=0.01)


def test_voc_palette_indices_and_polygons_give_masks(tmp_path):
    exports.write_pascal_voc(tmp_path, "train", {"a.png": [("no", 150, 5, 20, 20), *OBJECTS["a.png"]]})
    indices = 2 * EXPECTED.astype(np.uint8)
    indices[4:26, 149:171], indices[5:25, 150:170] = 255, 1
    (image := Image.fromarray(indices)).putpalette(bytes(reversed(range(256))) * 3)
    (tmp_path / "SegmentationObject").mkdir()
    image.save(tmp_path / "SegmentationObject/a.png")
    assert np.array_equal(read_masks(tmp_path), [indices == 1, EXPECTED])

    exports.write_pascal_voc(root := tmp_path / "roboflow", "train", OBJECTS)
    points = "".join(f"<{'xy'[n % 2]}{n // 2 + 1}>{x}</{'xy'[n % 2]}{n // 2 + 1}>" for n, x in enumerate(POLYGON))
    xml = (root / "Annotations/a.xml").read_text()
    (root / "Annotations/a.xml").write_text(xml.replace("</object>", f"<polygon>{points}</polygon></object>"))
    assert np.array_equal(read_masks(root), [EXPECTED])


def test_panoptic_file_gives_masks_and_stuff_classes(tmp_path):
    path = write_panoptic_dataset(tmp_path / "panoptic_train.json", [2])
    assert np.array_equal(read_masks(path), list(create_segment_masks(2).values()))
    assert open_dataset(path).stuff_names == {"sky", "soil"}
    checksum = compute_data_checksum([open_dataset(path, with_masks=True)])
    Image.new("RGB", (80, 60)).save(tmp_path / "panoptic_train/2.png")
    assert compute_data_checksum([open_dataset(path, with_masks=True)]) != checksum
    with pytest.raises(UserError, match="segment id .*2.png' lacks it"):
        read_masks(path)
    (tmp_path / "panoptic_train/2.png").unlink()
    with pytest.raises(UserError, match="panoptic_train/2.png"):
        read_masks(path)


def test_registered_panoptic_dataset_gives_masks(tmp_path):
    path = write_panoptic_dataset(tmp_path / "annotations.json", [1])
    png_directory = path.with_suffix("").rename(tmp_path / "segments")
    register_coco_panoptic("test_panoptic", {}, str(tmp_path / "images"), str(png_directory), str(path), "absent.json")
    assert np.array_equal(read_masks("test_panoptic"), list(create_segment_masks(1).values()))
    with pytest.raises(UserError, match="annotations/panoptic_val2017.json"):
        read_masks("coco_2017_val_panoptic")


@pytest.mark.parametrize("write_split", exports.WRITERS)
def test_box_only_export_is_rejected_for_masks(write_split, tmp_path):
    write_split(tmp_path, "train", OBJECTS)
    with pytest.raises(UserError, match="has only boxes and no masks"):
        read_masks(tmp_path)


@pytest.mark.parametrize(
    ("segmentation", "message"),
    [
        ([], r"no mask for 1 of 2 objects"),
        ([[]], r"no mask for 1 of 2 objects"),
        ([[20, 30, 100, 100]], "1 of 2 masks are empty"),
        ([POLYGON[:-1]], "even number"),
        ([[*POLYGON, 1e9, 5]], "far outside"),
        ([(np.array(POLYGON) / 200).tolist()], "fractions"),
        (encode_bitmap(EXPECTED.T), "mask is 160x200, but its image is 200x160"),
        ({"size": [160, 200], "counts": [5, 5]}, "run lengths"),
        ({"size": [160, 200], "counts": "~!"}, "not a compressed COCO RLE"),
    ],
)
def test_invalid_mask_reports_record_and_leaves_boxes_usable(segmentation, message, tmp_path):
    with pytest.raises(UserError, match=message) as error:
        read_masks(write_coco(tmp_path, [POLYGON], segmentation))
    assert "annotations[1]" in str(error.value) and len(open_dataset(tmp_path).boxes) == 1


def test_checksum_depends_on_masks_but_not_on_paths(tmp_path):
    first, moved = (write_panoptic_dataset(tmp_path / name / "panoptic.json", [0]) for name in "ab")
    paths = [first, moved, write_coco(tmp_path / "c", [POLYGON]), write_coco(tmp_path / "d", [POLYGON[2:]])]
    checksums = [compute_data_checksum([open_dataset(path, with_masks=True)]) for path in paths]
    assert checksums[0] == checksums[1] and checksums[2] != checksums[3]


@pytest.mark.parametrize("segmentation", [[POLYGON], encode_bitmap(EXPECTED)], ids=["polygon", "rle"])
@pytest.mark.parametrize(
    ("config", "opts"),
    [
        ("mask_dino_r50", ["INPUT.LARGE_SCALE_JITTER.SIZE", 256, "INPUT.LARGE_SCALE_JITTER.SCALES", (0.5, 2)]),
        (
            "ease_mask_dino_tiny",
            ["INPUT.MIN_SIZE_TRAIN", (140,), "INPUT.CROP.MIN_SIZES", (140,), "INPUT.SHRINK_TO", 140],
        ),
    ],
)
def test_masks_and_boxes_follow_augmented_image(config, opts, segmentation, tmp_path):
    write_coco(tmp_path, segmentation)
    Image.fromarray(EXPECTED).convert("RGB").save(tmp_path / "train/a.png")
    record, mapper = open_dataset(tmp_path, with_masks=True)[0], DetrDatasetMapper(load_config(config, opts), True)
    for seed in range(12):
        np.random.seed(seed)
        predicted_size = mapper.compute_output_size(160, 200)
        np.random.seed(seed)
        image, instances = map(mapper(record).get, ("image", "instances"))
        white, mask = image[0].numpy() > 128, instances.gt_masks.tensor.any(0).numpy()
        assert mask.shape == predicted_size and (config != "mask_dino_r50" or predicted_size == (256, 256))
        assert (white != mask).sum() <= 0.08 * white.sum()
        assert instances.gt_boxes.tensor.tolist() == [list(Image.fromarray(mask).getbbox())] * len(instances)


def test_check_data_draws_masks(tmp_path, capsys, monkeypatch):
    images = []
    monkeypatch.setattr("matplotlib.axes.Axes.imshow", lambda _, pixels, **options: images.append(pixels))
    main(["check-data", str(write_coco(tmp_path / "data", [POLYGON])), "--output", str(tmp_path / "out")])
    assert "1 objects have masks" in capsys.readouterr().out
    assert np.array_equal(images[1][..., 3] > 0, EXPECTED)  # the overlay follows the photo
