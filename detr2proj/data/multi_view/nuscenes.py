"""Reads a nuScenes root as a data set of samples with six views and 3D boxes."""

import logging
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import UserError
from ...garbage_collection import pause_garbage_collection
from ...modeling.classes import NUSCENES_CLASSES
from ..dataset import DetectionDataset
from ..splits import SplitHistory, hash_bytes
from . import tables
from .geometry import build_poses, compute_yaws, convert_quaternions, transform_boxes

logger = logging.getLogger(__name__)

CAMERAS = ("CAM_FRONT", "CAM_FRONT_RIGHT", "CAM_FRONT_LEFT", "CAM_BACK", "CAM_BACK_LEFT", "CAM_BACK_RIGHT")
LIDAR = "LIDAR_TOP"
CLASS_BY_CATEGORY = {
    **{f"vehicle.{name}": name for name in ("car", "truck", "trailer", "motorcycle", "bicycle")},
    **{
        f"human.pedestrian.{name}": "pedestrian" for name in ("adult", "child", "construction_worker", "police_officer")
    },
    **{"vehicle.bus.rigid": "bus", "vehicle.bus.bendy": "bus", "vehicle.construction": "construction_vehicle"},
    **{"movable_object.barrier": "barrier", "movable_object.trafficcone": "traffic_cone"},
}
BICYCLE_RACK = "static_object.bicycle_rack"
_MAX_SECONDS_PER_NEIGHBOUR = 1.5


@dataclass(frozen=True, eq=False, kw_only=True)
class MultiViewDataset(DetectionDataset):
    """One item per sample. `boxes` [objects, 9] is in the lidar frame, and `files` lists the first view's images."""

    view_files: np.ndarray  # [samples, views]
    view_sizes: np.ndarray  # [samples, views, 2], height and width
    lidar_to_image: np.ndarray  # [samples, views, 4, 4]
    lidar_to_global: np.ndarray  # [samples, 4, 4]
    ego_positions: np.ndarray  # [samples, 3]
    global_boxes: np.ndarray  # [objects, 9], with NaN for an undefined velocity
    attributes: np.ndarray  # [objects], names; "" if there is none
    bicycle_racks: dict[int, list[tables.Annotation]]  # by sample index

    def __getitem__(self, index: int) -> dict[str, Any]:
        span = slice(self.starts[index], self.starts[index + 1])
        views = zip(self.view_files[index].tolist(), self.view_sizes[index].tolist(), strict=True)
        return dict(
            file_name=self.files[index],
            image_id=self.image_ids[index],
            views=[dict(file_name=file, height=height, width=width) for file, (height, width) in views],
            lidar_to_image=self.lidar_to_image[index],
            boxes3d=self.boxes[span],
            labels=self.labels[span],
        )


class NuScenesSource:
    """A nuScenes root or one of its version directories, with the interface of `DataSource`."""

    def __init__(self, name: str) -> None:
        self.name, self.directory = name, tables.find_table_directory(Path(name).expanduser().absolute())
        self.scene_names = self._read_names("scene")
        self.splits = tables.assign_splits(self.directory, list(self.scene_names.values()))

    def _read_table[Row](self, name: str, row_type: type[Row]) -> list[Row]:
        return tables.read_json(self.directory / f"{name}.json", list[row_type])  # type: ignore[valid-type]

    def _read_names(self, name: str) -> dict[str, str]:
        return {row.token: row.name for row in self._read_table(name, tables.NamedRecord)}

    @cached_property
    def _samples(self) -> dict[str, tables.Sample]:
        return {row.token: row for row in self._read_table("sample", tables.Sample)}

    @cached_property
    def _annotations(self) -> dict[str, tables.Annotation]:
        return {row.token: row for row in self._read_table("sample_annotation", tables.Annotation)}

    @cached_property
    def _key_frames(self) -> dict[tuple[str, str], tuple[tables.SampleData, tables.Pose, tables.Calibration]]:
        """Returns each key frame with its ego pose and calibration, by (sample token, channel)."""
        channels = {row.token: row.channel for row in self._read_table("sensor", tables.Sensor)}
        calibrations = {row.token: row for row in self._read_table("calibrated_sensor", tables.Calibration)}
        rows = [row for row in self._read_table("sample_data", tables.SampleData) if row.is_key_frame]
        pose_tokens = {row.ego_pose_token for row in rows}
        poses = {row.token: row for row in self._read_table("ego_pose", tables.Pose) if row.token in pose_tokens}
        frames = ((row, poses[row.ego_pose_token], calibrations[row.calibrated_sensor_token]) for row in rows)
        return {(frame[0].sample_token, channels[frame[2].sensor_token]): frame for frame in frames}

    def open_dataset(
        self, role: str = "train", hold_out: float = 0.0, history: SplitHistory | None = None
    ) -> MultiViewDataset:
        """Opens the split for `role`: "train" or "val". A single split holds out a `hold_out` fraction of scenes."""
        if len(self.splits) > 1:
            return self.open_scenes(self.splits[role], role)
        ((split, names),) = self.splits.items()
        if not hold_out:
            held_out_hashes = set(history.held_out.tolist()) if history and role == "val" else set()
            rows = (row for token, row in self._samples.items() if hash_bytes(token.encode()) in held_out_hashes)
            if held_out := names & {self.scene_names[row.scene_token] for row in rows}:
                logger.info(f"Only the {len(held_out)} scenes of '{self.name}' that the model held out are evaluated.")
            return self.open_scenes(held_out or names, split)
        held_out = {name for name in names if hash_bytes(name.encode()) / 2**63 < hold_out}
        if not 0 < len(held_out) < len(names):
            raise UserError(f"'{self.name}' has one split, with too few scenes to hold some out. Pass --val-data.")
        return self.open_scenes(held_out if role == "val" else names - held_out, role)

    def open_scenes(self, names: set[str], split: str) -> MultiViewDataset:
        try:
            with pause_garbage_collection():
                tokens = [token for token, row in self._samples.items() if self.scene_names[row.scene_token] in names]
                if not tokens:
                    raise UserError(f"The split '{split}' of '{self.directory}' has no samples.")
                cameras = self._read_cameras(tokens)
                dataset = MultiViewDataset(**cameras, **self._read_objects(tokens, cameras["lidar_to_global"]))
        except KeyError as error:
            raise UserError(
                f"A table in '{self.directory}' refers to the token {error}, which no record has."
            ) from error
        except ValueError as error:
            raise UserError(f"A table in '{self.directory}' has an invalid rotation or calibration: {error}") from error
        logger.info(f"'{self.name}' (nuScenes, {split}): {len(dataset)} samples, {len(dataset.boxes)} objects.")
        return dataset

    def _read_cameras(self, tokens: list[str]) -> dict[str, Any]:
        keys = [(token, channel) for token in tokens for channel in (LIDAR, *CAMERAS)]
        if missing := next((key for key in keys if key not in self._key_frames), None):
            raise UserError(f"The sample '{missing[0]}' in '{self.directory}' has no key frame of {missing[1]}.")
        rows, poses, calibrations = zip(*map(self._key_frames.__getitem__, keys), strict=True)
        shape, root = (len(tokens), 1 + len(CAMERAS)), self.directory.parent
        ego_to_global, sensor_to_ego = (
            _build_pose_array(records).reshape(*shape, 4, 4) for records in (poses, calibrations)
        )
        sensor_to_global = ego_to_global @ sensor_to_ego  # each sensor has its own ego pose
        intrinsics = [
            row.camera_intrinsic for row, (_, channel) in zip(calibrations, keys, strict=True) if channel != LIDAR
        ]
        files = np.array([os.path.join(root, row.filename) for row in rows], np.dtypes.StringDType()).reshape(shape)[
            :, 1:
        ]
        if missing_files := [file for file in files.ravel().tolist() if not os.path.isfile(file)]:
            raise UserError(
                f"'{self.name}' lacks {len(missing_files)} of its {files.size} images, such as '{missing_files[0]}'."
            )
        sizes = np.reshape([(row.height, row.width) for row in rows], (*shape, 2))[:, 1:]
        lidar_to_camera = np.linalg.inv(sensor_to_global[:, 1:]) @ sensor_to_global[:, :1]
        return dict(
            name=self.name,
            files=files[:, 0].tolist(),
            image_ids=tokens,
            sizes=sizes[:, 0],
            fingerprints=np.array([[hash_bytes(token.encode())] * 2 for token in tokens]),
            label_files=[str(path) for path in self.directory.glob("*.json")],
            view_files=files,
            view_sizes=sizes,
            lidar_to_image=build_poses(np.reshape(intrinsics, (len(tokens), len(CAMERAS), 3, 3)), 0) @ lidar_to_camera,
            lidar_to_global=sensor_to_global[:, 0],
            ego_positions=ego_to_global[:, 0, :3, 3],
        )

    def _read_objects(self, tokens: list[str], lidar_to_global: np.ndarray) -> dict[str, Any]:
        category_names, attribute_names = self._read_names("category"), self._read_names("attribute")
        categories = {
            row.token: category_names[row.category_token] for row in self._read_table("instance", tables.Instance)
        }
        label_by_category = {category: NUSCENES_CLASSES.index(name) for category, name in CLASS_BY_CATEGORY.items()}
        sample_indices, rows = {token: index for index, token in enumerate(tokens)}, []
        racks: dict[int, list[tables.Annotation]] = {}
        for row in (row for row in self._annotations.values() if row.sample_token in sample_indices):
            if (category := categories[row.instance_token]) == BICYCLE_RACK:
                racks.setdefault(sample_indices[row.sample_token], []).append(row)
            elif category in label_by_category and row.num_lidar_pts + row.num_radar_pts:
                rows.append(row)
        rows.sort(key=lambda row: sample_indices[row.sample_token])
        samples = np.array([sample_indices[row.sample_token] for row in rows], int)
        rotations = convert_quaternions([row.rotation for row in rows])
        geometry = np.reshape([row.translation + row.size for row in rows], (-1, 6))
        global_boxes = np.column_stack([geometry, compute_yaws(rotations), self._compute_velocities(rows)])
        attributes = [attribute_names[row.attribute_tokens[0]] if row.attribute_tokens else "" for row in rows]
        return dict(
            classes=dict(enumerate(NUSCENES_CLASSES)),
            starts=samples.searchsorted(np.arange(len(tokens) + 1)),
            boxes=transform_boxes(np.linalg.inv(lidar_to_global)[samples], np.nan_to_num(global_boxes), rotations),
            labels=np.array([label_by_category[categories[row.instance_token]] for row in rows], int),
            crowd=np.zeros(len(rows), bool),
            areas=geometry[:, 3] * geometry[:, 4],
            exclusions=np.zeros(len(rows), np.int8),
            notes={},
            global_boxes=global_boxes,
            attributes=np.array(attributes, np.dtypes.StringDType()),
            bicycle_racks=racks,
        )

    def _compute_velocities(self, rows: list[tables.Annotation]) -> np.ndarray:
        """Returns the global (vx, vy) between each annotation's neighbours, or NaN if they are absent or distant."""

        def read_states(tokens: list[str]) -> np.ndarray:
            neighbours = map(self._annotations.__getitem__, tokens)
            states = [(*row.translation[:2], 1e-6 * self._samples[row.sample_token].timestamp) for row in neighbours]
            return np.reshape(states, (-1, 3))

        changes = read_states([row.next or row.token for row in rows]) - read_states(
            [row.prev or row.token for row in rows]
        )
        limits = _MAX_SECONDS_PER_NEIGHBOUR * np.array([bool(row.prev) + bool(row.next) for row in rows])
        seconds = np.where((changes[:, 2] > 0) & (changes[:, 2] <= limits), changes[:, 2], np.nan)
        return changes[:, :2] / seconds[:, None]


def _build_pose_array(records: tuple[tables.Pose, ...]) -> np.ndarray:
    return build_poses(convert_quaternions([row.rotation for row in records]), [row.translation for row in records])
