"""Generates small scenes of coloured boxes around a vehicle with six cameras, in nuScenes' table format."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from ...modeling.classes import NUSCENES_CLASSES
from . import geometry
from .nuscenes import CAMERAS, CLASS_BY_CATEGORY, LIDAR
from .scoring import infer_attribute
from .tables import TABLE_NAMES

VERSION = "v1.0-generated"
_HEIGHT, _WIDTH, _FOCAL_LENGTH, _HORIZON = 72, 128, 91.0, 20.0
_SUPERSAMPLING = 3
_CAMERA_AZIMUTHS = np.radians([0, -60, 60, 180, 120, -120])  # in the ego frame, in the order of CAMERAS
_CAMERA_HEIGHT = 3.0
_DISTANCE_RANGE, _OBJECT_COUNT_RANGE = (7.0, 18.0), (16, 28)
_FRAME_SECONDS = 0.5
# Per class, in the order of NUSCENES_CLASSES: width, length, height, the highest speed, and the colour.
_CLASS_PROPERTIES = np.array(
    [
        [1.9, 4.4, 1.6, 3, 230, 40, 40],
        [2.4, 6.0, 2.6, 2, 40, 90, 240],
        [2.6, 5.0, 2.8, 1, 245, 225, 30],
        [2.7, 8.0, 3.0, 2, 40, 190, 60],
        [2.4, 6.5, 2.4, 1, 150, 60, 220],
        [2.4, 0.6, 1.0, 0, 245, 245, 245],
        [0.8, 2.1, 1.4, 3, 30, 225, 225],
        [0.7, 1.7, 1.3, 2, 245, 70, 220],
        [0.7, 0.7, 1.8, 1, 170, 255, 130],
        [0.6, 0.6, 1.0, 0, 255, 140, 20],
    ]
)
_FACE_BRIGHTNESS = (1.0, 0.55, 0.75, 0.75, 0.9)  # in the order of BOX_FACES, so that the heading is visible

Tables = dict[str, list[dict[str, Any]]]


def _serialise_pose(pose: np.ndarray) -> dict[str, list[float]]:
    return dict(
        translation=pose[:3, 3].tolist(), rotation=geometry.convert_to_quaternions(pose[None, :3, :3])[0].tolist()
    )


def _build_sensor_poses() -> dict[str, np.ndarray]:
    """Returns each sensor's pose in the ego frame. The lidar's x axis points right, as in nuScenes."""
    forward_camera = geometry.build_poses(np.array([[0.0, 0, 1], [-1, 0, 0], [0, -1, 0]]), (0.5, 0, _CAMERA_HEIGHT))
    cameras = geometry.build_poses(geometry.build_yaw_rotations(_CAMERA_AZIMUTHS), 0) @ forward_camera
    lidar = geometry.build_poses(geometry.build_yaw_rotations(-np.pi / 2), (0.3, 0, 1.8))
    return {LIDAR: lidar} | dict(zip(CAMERAS, cameras, strict=True))


def _sample_objects(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Returns the labels and ego-frame boxes of objects that do not intersect."""
    labels: list[int] = []
    boxes = np.empty((0, 9))
    for label in rng.integers(len(NUSCENES_CLASSES), size=rng.integers(*_OBJECT_COUNT_RANGE)).tolist():
        size = _CLASS_PROPERTIES[label, :3] * rng.uniform(0.95, 1.05)
        distance = rng.uniform(_DISTANCE_RANGE[0] + size[1] / 2, _DISTANCE_RANGE[1])
        (azimuth, yaw), speed = rng.uniform(-np.pi, np.pi, 2), _CLASS_PROPERTIES[label, 3] * max(0, rng.uniform(-1, 1))
        centre = distance * np.array([np.cos(azimuth), np.sin(azimuth)])
        if (np.hypot(*(boxes[:, :2] - centre).T) > (np.hypot(*boxes[:, 3:5].T) + np.hypot(*size[:2])) / 2 + 0.5).all():
            labels.append(label)
            boxes = np.vstack([boxes, [*centre, size[2] / 2, *size, yaw, speed * np.cos(yaw), speed * np.sin(yaw)]])
    return np.array(labels), boxes


def _render_view(labels: np.ndarray, corners: np.ndarray, to_image: np.ndarray, ground_intensity: int) -> Image.Image:
    """Paints the visible faces of boxes with `corners` [N, 8, 3], from far to near."""
    image = Image.new("RGB", (_SUPERSAMPLING * _WIDTH, _SUPERSAMPLING * _HEIGHT), (ground_intensity,) * 3)
    draw, points = ImageDraw.Draw(image), geometry.transform_points(to_image, corners)
    draw.rectangle((0, 0, image.width, _SUPERSAMPLING * _HORIZON), (110, 130, 160))
    in_front = np.flatnonzero(points[..., 2].min(1) > 0.5)
    for index in in_front[np.argsort(-points[in_front, :, 2].mean(1))]:
        faces = (_SUPERSAMPLING * points[index, :, :2] / points[index, :, 2:] - 0.5)[geometry.BOX_FACES]
        (ax, ay), (bx, by) = (faces[:, 1] - faces[:, 0]).T, (faces[:, 2] - faces[:, 1]).T
        for face in np.flatnonzero(ax * by < ay * bx):
            colour = _FACE_BRIGHTNESS[face] * _CLASS_PROPERTIES[labels[index], 4:]
            draw.polygon(faces[face].round().ravel().tolist(), tuple(colour.astype(int).tolist()))
    return image.reduce(_SUPERSAMPLING)


class _SceneWriter:
    def __init__(self, root: Path, seed: int) -> None:
        self.root, self.rng, self.sensor_poses = root, np.random.default_rng(seed), _build_sensor_poses()
        self.intrinsics = [[_FOCAL_LENGTH, 0.0, _WIDTH / 2], [0.0, _FOCAL_LENGTH, _HORIZON], [0.0, 0.0, 1.0]]
        self.categories = {name: category for category, name in reversed(CLASS_BY_CATEGORY.items())}
        self.tables: Tables = defaultdict(list)
        self.tables["category"] = [dict(token=name, name=name) for name in self.categories.values()]
        attributes = {infer_attribute(name, speed) for name in NUSCENES_CLASSES for speed in (0, 1)} - {""}
        self.tables["attribute"] = [dict(token=name, name=name) for name in sorted(attributes)]
        self.tables["log"], self.tables["map"] = (
            [dict(token="log")],
            [dict(token="map", log_tokens=["log"], filename="")],
        )
        for channel, pose in self.sensor_poses.items():
            (root / "samples" / channel).mkdir(parents=True, exist_ok=True)
            self.tables["sensor"].append(
                dict(token=channel, channel=channel, modality="lidar" if channel == LIDAR else "camera")
            )
            calibration = dict(
                token=channel, sensor_token=channel, camera_intrinsic=[] if channel == LIDAR else self.intrinsics
            )
            self.tables["calibrated_sensor"].append(calibration | _serialise_pose(pose))

    def write_scene(self, name: str, frame_count: int) -> None:
        labels, boxes = _sample_objects(self.rng)
        position, yaw = (*self.rng.uniform(0, 1000, 2), 0), self.rng.uniform(-np.pi, np.pi)
        boxes = geometry.transform_boxes(geometry.build_poses(geometry.build_yaw_rotations(yaw), position), boxes)
        tokens = ["", *(f"{name}-{frame}" for frame in range(frame_count)), ""]
        self.tables["scene"].append(
            dict(token=name, name=name, log_token="log", first_sample_token=tokens[1], last_sample_token=tokens[-2])
        )
        self.tables["instance"] += [
            dict(token=f"{name}/{index}", category_token=self.categories[NUSCENES_CLASSES[label]])
            for index, label in enumerate(labels)
        ]
        for frame, (previous, token, following) in enumerate(zip(tokens, tokens[1:], tokens[2:], strict=False)):
            timestamp = round(1e6 * _FRAME_SECONDS * frame)
            self.tables["sample"].append(
                dict(token=token, timestamp=timestamp, scene_token=name, prev=previous, next=following)
            )
            self._write_sensors(token, geometry.build_poses(geometry.build_yaw_rotations(yaw), position), labels, boxes)
            rotations = geometry.convert_to_quaternions(geometry.build_yaw_rotations(boxes[:, 6])).tolist()
            for index, (label, box) in enumerate(zip(labels, boxes.tolist(), strict=True)):
                attribute = infer_attribute(NUSCENES_CLASSES[label], np.hypot(*box[7:]))
                links = dict(prev=previous and f"{previous}/{index}", next=following and f"{following}/{index}")
                self.tables["sample_annotation"].append(
                    dict(token=f"{token}/{index}", sample_token=token, instance_token=f"{name}/{index}", **links)
                    | dict(translation=box[:3], size=box[3:6], rotation=rotations[index], visibility_token="")
                    | dict(attribute_tokens=[attribute] if attribute else [], num_lidar_pts=1, num_radar_pts=0)
                )
            boxes[:, :2] += _FRAME_SECONDS * boxes[:, 7:]
            yaw += self.rng.uniform(0.3, 0.7)  # the vehicle rotates without translation, so every frame is a new view

    def _write_sensors(self, token: str, ego_pose: np.ndarray, labels: np.ndarray, boxes: np.ndarray) -> None:
        self.tables["ego_pose"].append(dict(token=token) | _serialise_pose(ego_pose))
        corners, ground_intensity = geometry.compute_corners(boxes), int(self.rng.integers(50, 90))
        for channel, pose in self.sensor_poses.items():
            filename = "" if channel == LIDAR else f"samples/{channel}/{token}.jpg"
            if filename:
                to_image = geometry.compose_camera_matrix(self.intrinsics, ego_pose @ pose)
                _render_view(labels, corners, to_image, ground_intensity).save(
                    self.root / filename, quality=95, subsampling=0
                )
            self.tables["sample_data"].append(
                dict(token=f"{token}/{channel}", sample_token=token, ego_pose_token=token, filename=filename)
                | dict(calibrated_sensor_token=channel, is_key_frame=True, width=_WIDTH, height=_HEIGHT)
            )


def write_scenes(root: Path, train_count: int, val_count: int, seed: int = 0, frame_count: int = 2) -> Path:
    """Writes `train_count` and `val_count` scenes of `frame_count` samples each to the nuScenes root `root`."""
    writer, names = _SceneWriter(root, seed), [f"scene-{seed}-{index}" for index in range(train_count + val_count)]
    for name in names:
        writer.write_scene(name, frame_count)
    (root / VERSION).mkdir(exist_ok=True)
    for table in (*TABLE_NAMES, "log", "map", "visibility"):
        (root / VERSION / f"{table}.json").write_text(json.dumps(writer.tables[table]))
    splits = {"generated_train": names[:train_count], "generated_val": names[train_count:]}
    (root / VERSION / "splits.json").write_text(json.dumps(splits))
    return root
