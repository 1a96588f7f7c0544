"""Training and validation splits are disjoint."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from detr2proj import UserError
from detr2proj.cli import main, train
from detr2proj.data.splits import SplitHistory, choose_hold_out
from detr2proj.data.synthetic import write_shapes
from tests.support import exports
from tests.support.datasets import open_dataset
from tests.support.runs import build_train_arguments, read_final_weights

SINGLE_OBJECT = [("wasp", 9, 9, 30, 20)]


def list_split_filenames(root):
    return [{Path(file).name for file in open_dataset(str(root), role, 0.2).files} for role in ("train", "val")]


def read_evaluated_image_ids(output_directory):
    return {
        detection["image_id"]
        for detection in json.loads((output_directory / "inference/coco_instances_results.json").read_text())
    }


def build_hold_out_arguments(data_path, output_directory, *extra_arguments, **options):
    arguments = build_train_arguments(
        data_path, output_directory, "SOLVER.STEPS", "()", "SOLVER.WARMUP_ITERS", 0, *extra_arguments, **options
    )
    arguments[2:6] = ["--train-data", str(data_path)]
    return arguments


def run_evaluation(checkpoint_path, data_path, output_directory):
    train(
        [
            "--eval-only",
            "--val-data",
            str(data_path),
            "MODEL.WEIGHTS",
            str(checkpoint_path),
            "OUTPUT_DIR",
            str(output_directory),
        ]
    )
    return json.loads((output_directory / "inference/report.json").read_text())


@pytest.mark.parametrize("seed", range(20))
def test_training_image_never_moves_to_validation(seed, shapes_dataset):
    hashes, dataset = (
        np.random.default_rng(seed).integers(2**63, size=300),
        open_dataset(str(shapes_dataset / "train.json")),
    )
    hold_out_masks = []
    for count in (5, 6, 40, 41, 300):
        extended_dataset = replace(dataset, files=[""] * count, fingerprints=np.tile(hashes[:count, None], 2))
        hold_out_masks.append(choose_hold_out(extended_dataset, 0.2, SplitHistory()))
        assert hold_out_masks[-1].any() and not hold_out_masks[-1].all()
    assert not any(
        (hold_out_masks[-1][: len(previous_mask)] & ~previous_mask).any() for previous_mask in hold_out_masks
    )
    assert np.array_equal(hold_out_masks[-1][:40], hold_out_masks[2]) and 0.1 < hold_out_masks[-1].mean() < 0.3


def test_hold_out_assigns_duplicates_to_same_split(tmp_path):
    names = [
        f"photo{image_index}_jpg.rf.{image_index:016x}{copy_index:016x}.jpg"
        for image_index in range(12)
        for copy_index in range(3)
    ]
    exports.write_labelme(
        tmp_path, "", dict.fromkeys([*names, *(f"twin{image_index}.jpg" for image_index in range(12))], SINGLE_OBJECT)
    )
    for image_index in range(12):
        shutil.copy(tmp_path / names[3 * image_index], tmp_path / f"twin{image_index}.jpg")
    training, held_out = (
        {name.removeprefix("twin").removeprefix("photo").replace(".", "_").split("_")[0] for name in split}
        for split in list_split_filenames(tmp_path)
    )
    assert training and held_out and not training & held_out


def test_hold_out_rejects_dataset_of_identical_images(tmp_path):
    exports.write_labelme(tmp_path, "", dict.fromkeys(["a.jpg", "b.jpg"], SINGLE_OBJECT))
    shutil.copy(tmp_path / "a.jpg", tmp_path / "b.jpg")
    with pytest.raises(UserError, match="copies of one image"):
        list_split_filenames(tmp_path)


def test_evaluation_uses_stored_split_for_moved_and_extended_dataset(tmp_path):
    write_shapes(tmp_path / "data/all.json", count=12, seed=0, size=(90, 120))
    train(build_hold_out_arguments(tmp_path / "data", tmp_path / "run"))
    held_out = read_evaluated_image_ids(tmp_path / "run")
    write_shapes(tmp_path / "moved/all.json", count=14, seed=0, size=(90, 120))
    report = run_evaluation(tmp_path / "run/model_best.pth", tmp_path / "moved/all.json", tmp_path / "again")
    assert read_evaluated_image_ids(tmp_path / "again") == held_out | {13, 14}
    assert (report["images"], report["training_images"]) == (len(held_out) + 2, 0)
    assert (report["weights"], report["data"]) == (
        str(tmp_path / "run/model_best.pth"),
        str(tmp_path / "moved/all.json"),
    )


def test_fine_tuning_never_holds_out_inherited_training_images(shapes_dataset, trained_run, tmp_path):
    write_shapes(tmp_path / "data/all.json", count=9, seed=0, size=(90, 120))  # `trained_run` used the first 7
    train(
        build_hold_out_arguments(tmp_path / "data", tmp_path / "run", "MODEL.WEIGHTS", trained_run / "model_final.pth")
    )
    assert set() < read_evaluated_image_ids(tmp_path / "run") <= {8, 9}


def test_split_overlap_is_counted(shapes_dataset, trained_run, tmp_path, capsys):
    assert (
        run_evaluation(trained_run / "model_final.pth", shapes_dataset / "train.json", tmp_path / "run")[
            "training_images"
        ]
        == 7
    )
    assert "7 of the 7 validation images" in (tmp_path / "run/log.txt").read_text()
    exports.write_labelme(tmp_path / "data", "train", dict.fromkeys(["a.jpg", "b.jpg"], SINGLE_OBJECT))
    exports.write_labelme(tmp_path / "data", "val", dict.fromkeys(["a.jpg", "c.jpg"], SINGLE_OBJECT))
    main(["check-data", str(tmp_path / "data"), "--output", str(tmp_path / "sheets")])
    assert "also in 'train', or are copies of images there: 1" in capsys.readouterr().out


def test_checkpoint_without_stored_split_uses_legacy_permutation(tmp_path, monkeypatch):
    """Release 0.1 held out the first fifth of RandomState(0)'s permutation, and stored no `split`."""
    data_path = tmp_path / "data"
    write_shapes(data_path / "all.json", count=10, seed=0, size=(90, 120))
    with monkeypatch.context() as patch:
        patch.setattr("detr2proj.engine.run_spec.SplitHistory", lambda: SplitHistory(by_permutation=True))
        for name, steps in (("uninterrupted", 4), ("old", 2)):
            train(build_hold_out_arguments(data_path, tmp_path / name, steps=steps))
    checkpoint = torch.load(path := tmp_path / "old/model_final.pth")
    del checkpoint["split"]
    torch.save(checkpoint, path)

    run_evaluation(path, data_path / "all.json", tmp_path / "evaluation")
    assert read_evaluated_image_ids(tmp_path / "evaluation") == {3, 9}
    shutil.copy(path, tmp_path / "old.pth")
    for steps in (3, 4):
        train(build_hold_out_arguments(data_path, tmp_path / "old", "--resume", steps=steps))
    assert read_evaluated_image_ids(tmp_path / "old") == {3, 9}
    torch.testing.assert_close(
        read_final_weights(tmp_path / "old"), read_final_weights(tmp_path / "uninterrupted"), atol=0, rtol=0
    )

    write_shapes(data_path / "all.json", count=11, seed=0, size=(90, 120))
    with pytest.raises(SystemExit, match="has changed since"):
        run_evaluation(tmp_path / "old.pth", data_path, tmp_path / "changed")
