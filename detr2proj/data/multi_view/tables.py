"""Finds and parses nuScenes' tables, and assigns their scenes to splits."""

import codecs
from pathlib import Path
from typing import Annotated

import msgspec

from ...errors import UserError

# The numbers of the validation scenes in nuScenes' official splits (Caesar et al., 2020), as inclusive ranges.
_VALIDATION_SCENES = {
    "v1.0-mini": "103-103 916-916",
    "v1.0-trainval": """
    3-3 12-18 35-36 38-39 92-110 221-221 268-278 329-332 344-346 519-524 552-565 625-627 629-630 632-638 770-771
    775-775 777-778 780-784 794-800 802-802 904-917 919-931 962-963 966-969 971-972 1059-1073
    """,
}

Vector = tuple[float, float, float]
Quaternion = tuple[float, float, float, float]
Length = Annotated[float, msgspec.Meta(gt=0)]


class Record(msgspec.Struct, gc=False):
    token: str


class NamedRecord(Record):
    name: str


class Sensor(Record):
    channel: str


class Instance(Record):
    category_token: str


class Sample(Record):
    timestamp: int
    scene_token: str


class Pose(Record):
    translation: Vector
    rotation: Quaternion


class Calibration(Pose):
    sensor_token: str
    camera_intrinsic: tuple[Vector, ...] = ()


class SampleData(msgspec.Struct, gc=False):
    sample_token: str
    ego_pose_token: str
    calibrated_sensor_token: str
    is_key_frame: bool
    filename: str
    width: int = 0
    height: int = 0


class Annotation(Pose):
    sample_token: str
    instance_token: str
    attribute_tokens: tuple[str, ...]
    size: tuple[Length, Length, Length]
    num_lidar_pts: int
    num_radar_pts: int
    prev: str
    next: str


TABLE_NAMES = (
    *("attribute", "calibrated_sensor", "category", "ego_pose", "instance"),
    *("sample", "sample_annotation", "sample_data", "scene", "sensor"),
)


def list_table_directories(path: Path) -> list[Path]:
    """Returns `path` if it holds nuScenes tables, and otherwise those of its subdirectories that do."""
    candidates = [path, *sorted(path.iterdir())] if path.is_dir() else []
    return [
        directory
        for directory in candidates
        if any((directory / f"{name}.json").is_file() for name in ("sample_data", "ego_pose"))
    ]


def find_table_directory(path: Path) -> Path:
    """Returns the one version in the root `path`. Among the official versions, prefers trainval and then mini."""
    directories = list_table_directories(path)
    if not directories:
        raise UserError(f"'{path}' is not a nuScenes root: no directory in it, such as v1.0-mini, has the tables.")
    official = [path / name for name in ("v1.0-trainval", "v1.0-mini", "v1.0-test") if path / name in directories]
    if len(directories) > max(1, len(official)):
        raise UserError(f"'{path}' has several versions. Pass one of them: {', '.join(map(str, directories))}")
    directory = (official or directories)[0]
    if missing_names := [f"{name}.json" for name in TABLE_NAMES if not (directory / f"{name}.json").is_file()]:
        raise UserError(f"'{directory}' lacks these nuScenes tables: {', '.join(missing_names)}.")
    return directory


def read_json[Contents](path: Path, contents_type: type[Contents]) -> Contents:
    try:
        return msgspec.json.decode(path.read_bytes().removeprefix(codecs.BOM_UTF8), type=contents_type)
    except (OSError, msgspec.MsgspecError) as error:
        raise UserError(f"Cannot read the nuScenes table '{path}': {error}") from error


def assign_splits(directory: Path, scene_names: list[str]) -> dict[str, set[str]]:
    """Returns the scene names under "train" and "val", or under "all" if the tables have no such splits."""
    if (path := directory / "splits.json").is_file():
        splits: dict[str, set[str]] = {}
        for name, scenes in read_json(path, dict[str, list[str]]).items():
            role = next((role for role in ("train", "val") if name.rpartition("_")[2] == role), None)
            if unknown_scenes := sorted(set(scenes) - set(scene_names)):
                raise UserError(f"'{path}' lists the scene '{unknown_scenes[0]}', which scene.json lacks.")
            if role in splits:
                raise UserError(f"'{path}' has several splits whose name ends in '{role}'. Keep one.")
            splits |= {role: set(scenes)} if role else {}
        if not splits:
            raise UserError(f"'{path}' has no split whose name ends in '_train' or '_val'.")
        return splits
    if directory.name not in _VALIDATION_SCENES:
        return {"all": set(scene_names)}
    ranges = (map(int, text.split("-")) for text in _VALIDATION_SCENES[directory.name].split())
    validation_names = {f"scene-{number:04}" for first, last in ranges for number in range(first, last + 1)}
    return {"train": set(scene_names) - validation_names, "val": set(scene_names) & validation_names}
