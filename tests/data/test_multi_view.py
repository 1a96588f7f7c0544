"""The nuScenes reader, the multi-view augmentations and the metric."""

import json
import shutil

import numpy as np
import pytest

from detr2proj import UserError, load_config
from detr2proj.data.catalog import DataSource
from detr2proj.data.multi_view import geometry
from detr2proj.data.multi_view.mapper import MultiViewMapper
from detr2proj.data.multi_view.nuscenes import NuScenesSource
from detr2proj.data.multi_view.synthetic import VERSION
from detr2proj.data.multi_view.tables import assign_splits
from detr2proj.visualization.scenes import read_views
from tests.support.scenes import edit_table, evaluate_noisy_detections, write_metric_scenes

# From nuscenes-devkit 1.2.0, for the results file that `test_metric_equals_devkit` writes. mAP and NDS are percent.
DEVKIT_SCORES = {
    **{"mAP": 30.681793559344094, "NDS": 38.41465863813254, "mATE": 1.0014118955105196, "mASE": 0.1506453834456332},
    **{"mAOE": 0.4826726637667421, "mAVE": 0.5142245940913408, "mAAE": 0.5450811728502343},
}


def open_scenes(root, role="train"):
    return NuScenesSource(str(root)).open_dataset(role)


def read_centre_colours(views, lidar_to_image, boxes):
    """Returns the colour at each box centre that projects into a view."""
    colours = []
    for view, matrix in zip(views, lidar_to_image, strict=True):
        points = geometry.transform_points(matrix, boxes[:, :3])
        pixels = points[:, :2] / points[:, 2:]
        is_visible = (points[:, 2] > 1) & ((pixels > 0) & (pixels < view.shape[1::-1])).all(1)
        colours += [view[int(v), int(u)] for u, v in pixels[is_visible]]
    return np.array(colours)


def test_metric_equals_devkit(tmp_path):
    dataset = open_scenes(write_metric_scenes(tmp_path, seed=0), "val")
    scores = evaluate_noisy_detections(dataset, tmp_path / "output", noise=1.0)
    assert {name: scores[name] for name in DEVKIT_SCORES} == pytest.approx(DEVKIT_SCORES, abs=1e-6)


def test_ground_truth_scores_100_and_fills_the_results_file(scenes_root, tmp_path):
    dataset = open_scenes(scenes_root)
    scores = evaluate_noisy_detections(dataset, tmp_path, noise=0.0)
    assert (scores["mAP"], scores["NDS"]) == pytest.approx((100, 100))
    results = json.loads((tmp_path / "results_nusc.json").read_bytes())["results"]
    annotation = json.loads((scenes_root / VERSION / "sample_annotation.json").read_bytes())[0]
    assert list(results) == dataset.image_ids
    assert results[annotation["sample_token"]][0]["translation"] == pytest.approx(annotation["translation"])


@pytest.mark.parametrize("seed", range(4))
def test_augmented_boxes_project_onto_their_objects(scenes_root, seed):
    opts = ["INPUT.VIEWS.SIZE", (112, 256), "INPUT.VIEWS.GRID_MASK", 0.0, "INPUT.FORMAT", "RGB"]
    record = open_scenes(scenes_root)[seed]
    np.random.seed(seed)
    sample = MultiViewMapper(load_config("petr_r50", opts))(record)
    boxes, matrices = sample["instances"].gt_boxes3d.double().numpy(), sample["lidar_to_image"].numpy()
    assert abs(boxes[:, :2] - record["boxes3d"][:, :2]).max() > 0.1
    for colours in (
        read_centre_colours(read_views(record), record["lidar_to_image"], record["boxes3d"]),
        read_centre_colours(sample["image"].permute(0, 2, 3, 1).numpy(), matrices, boxes),
    ):
        assert len(colours) >= 8 and colours.max(1).min() > 95  # the ground is darker
    # One map of the image plane takes every corner to its augmented position, so sizes and yaws moved with the scene.
    before, after = (
        geometry.transform_points(matrix[0], geometry.compute_corners(rows)).reshape(-1, 3)
        for matrix, rows in ((record["lidar_to_image"], record["boxes3d"]), (matrices, boxes))
    )
    np.testing.assert_allclose(before @ np.linalg.lstsq(before, after)[0], after, atol=0.01)


def test_velocities_follow_headings(scenes_root):
    boxes = open_scenes(scenes_root).boxes
    moving = boxes[np.hypot(*boxes[:, 7:].T) > 0.2]
    assert len(moving) > 5
    np.testing.assert_allclose(np.cos(np.arctan2(moving[:, 8], moving[:, 7]) - moving[:, 6]), 1)


def test_official_versions_have_official_splits(tmp_path):
    names = [f"scene-{number:04}" for number in range(1, 1111)]
    splits = assign_splits(tmp_path / "v1.0-trainval", names)
    assert (
        len(splits["val"]) == 150 and {"scene-0003", "scene-1073"} <= splits["val"] and "scene-0001" in splits["train"]
    )
    assert assign_splits(tmp_path / "v1.0-mini", names)["val"] == {"scene-0103", "scene-0916"}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda root: (root / VERSION / "instance.json").unlink(), "lacks these nuScenes tables: instance.json"),
        (lambda root: next(root.glob("samples/CAM_BACK/scene-0-0-0*")).unlink(), "lacks 1 of its 60 images.*CAM_BACK"),
        (lambda root: edit_table(root, "sample_data", lambda rows: rows.pop(2)), "no key frame of CAM_FRONT_RIGHT"),
        (lambda root: edit_table(root, "ego_pose", lambda rows: rows.pop(0)), "token 'scene-0-0-0', which no record"),
        (
            lambda root: edit_table(root, "sample_annotation", lambda rows: rows[3].update(size=[1, 0, 1])),
            r"\[3\].size",
        ),
        (lambda root: (root / VERSION / "scene.json").write_text("[{"), "Cannot read the nuScenes table.*scene.json"),
    ],
)
def test_damaged_root_is_rejected_with_its_cause(scenes_root, tmp_path, damage, message):
    damage(root := shutil.copytree(scenes_root, tmp_path / "root"))
    with pytest.raises(UserError, match=message):
        open_scenes(root)


def test_2d_reader_names_the_3d_config(scenes_root):
    with pytest.raises(UserError, match="need a 3D config"):
        DataSource(str(scenes_root))


def test_splits_file_may_have_a_byte_order_mark(tmp_path):
    (tmp_path / "splits.json").write_text('{"my_train": ["a"],\r\n "my_val": ["b"]}', "utf-8-sig")
    assert assign_splits(tmp_path, ["a", "b"]) == {"train": {"a"}, "val": {"b"}}
