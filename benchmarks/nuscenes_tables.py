"""Times the nuScenes reader on generated tables with the row counts and the token lengths of v1.0-trainval."""

import json
import multiprocessing
import resource
import tempfile
import time
from itertools import islice
from pathlib import Path
from typing import Any

from detr2proj.data.multi_view.nuscenes import NuScenesSource
from detr2proj.data.multi_view.synthetic import VERSION, write_scenes

_SCENE_COUNT, _VALIDATION_SCENE_COUNT, _SAMPLES_PER_SCENE = 850, 150, 40
_OBJECTS_PER_SAMPLE, _FRAMES_PER_SAMPLE = 36, 77
_TOKEN_KEYS = ("token", "sample_token", "scene_token", "instance_token", "ego_pose_token", "prev", "next", "name")
_SWEEP_FIELDS = {"is_key_frame": False, "filename": "sweeps/" + "x" * 80, "prev": "p", "next": "n", "timestamp": 10**15}

Row = dict[str, Any]


def repeat_rows(rows: list[Row], count: int, keys: tuple[str, ...], changes: Row) -> list[Row]:
    """Returns `rows` and copies of them, `count` in all. Copies get `changes`, and a new prefix for each of `keys`."""
    copies = (
        row | changes | {key: f"{index}/{row[key]}" for key in keys if row[key]}
        for index in range(count)
        for row in rows
    )
    return [*rows, *islice(copies, count - len(rows))]


def write_tables(root: Path) -> None:
    """Repeats one generated scene. All scenes share its image files."""
    directory = write_scenes(root, 1, 0, frame_count=_SAMPLES_PER_SCENE) / VERSION
    tables = {path.stem: json.loads(path.read_bytes()) for path in directory.glob("*.json")}
    annotations, frame_count = tables["sample_annotation"], _SAMPLES_PER_SCENE * _FRAMES_PER_SAMPLE
    annotations = repeat_rows(annotations, _SAMPLES_PER_SCENE * _OBJECTS_PER_SAMPLE, ("token",), {})
    scene_tables = {name: tables[name] for name in ("scene", "sample", "instance")} | {
        "sample_annotation": annotations,
        "sample_data": repeat_rows(tables["sample_data"], frame_count, ("token", "ego_pose_token"), _SWEEP_FIELDS),
        "ego_pose": repeat_rows(tables["ego_pose"], frame_count, ("token",), {"timestamp": 10**15}),
    }
    for name, rows in scene_tables.items():
        rows = [row | {key: f"@@@{row[key]:0>29}" for key in _TOKEN_KEYS if row.get(key)} for row in rows]
        template = json.dumps(rows, indent=0)[1:-1]
        with (directory / f"{name}.json").open("w") as file:
            file.writelines(",["[not scene] + template.replace("@@@", f"{scene:03}") for scene in range(_SCENE_COUNT))
            file.write("]")
    names = [row["name"] for row in json.loads((directory / "scene.json").read_bytes())]
    splits = {"full_val": names[:_VALIDATION_SCENE_COUNT], "full_train": names[_VALIDATION_SCENE_COUNT:]}
    (directory / "splits.json").write_text(json.dumps(splits))


def main() -> None:
    with tempfile.TemporaryDirectory() as root:
        (writer := multiprocessing.Process(target=write_tables, args=(Path(root),))).start()
        writer.join()
        gigabytes, start = sum(path.stat().st_size for path in Path(root).rglob("*.json")) / 1e9, time.perf_counter()
        source = NuScenesSource(root)
        datasets = [source.open_dataset(role) for role in ("train", "val")]
        print(
            f"{gigabytes:.1f} GB of tables, {sum(map(len, datasets))} samples and "
            f"{sum(len(dataset.boxes) for dataset in datasets)} boxes: {time.perf_counter() - start:.0f} s, "
            f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f} GB at the peak."
        )


if __name__ == "__main__":
    main()
