"""Sampling, bucketing and padding of training batches."""

from dataclasses import replace

import numpy as np
import pytest

from detr2proj import load_config
from detr2proj.core.boxes import SigmoidBoxCoder
from detr2proj.data import DetrDatasetMapper
from detr2proj.data.loader import TrainingBatches
from detr2proj.modeling.tasks.box import BoxTask
from detr2proj.modeling.tasks.collate import ShapeBuckets
from tests.support import exports
from tests.support.datasets import open_dataset
from tests.support.models import get_config_path

BUCKETS = ShapeBuckets(64, 100)
COCO_SIZES = [(480, 640)] * 4 + [(427, 640)] * 3 + [(640, 480), (640, 427), (375, 500), (612, 612), (360, 640)]


def build_batches(dataset, config="dino_r50", opts=(), **options):
    mapper = DetrDatasetMapper(load_config(get_config_path(config), opts), is_train=True)
    return TrainingBatches([dataset], mapper, seed=3, buckets=BUCKETS, **options)


@pytest.fixture(scope="module")
def dataset(shapes_dataset):
    return open_dataset(str(shapes_dataset / "train.json"))


@pytest.mark.parametrize(("config", "opts"), [("dino_r50", []), ("dino_tiny", ["INPUT.SHRINK_TO", 70])])
def test_predicted_size_equals_augmented_size(dataset, config, opts):
    mapper = build_batches(dataset, config, opts, batch_size=1).mapper
    for seed in range(30):
        np.random.seed(seed)
        predicted = mapper.compute_output_size(90, 120)
        np.random.seed(seed)
        assert mapper(dataset[0])["image"].shape[1:] == predicted


def test_window_covers_all_images_and_depends_only_on_seed_and_step(dataset):
    batches = build_batches(dataset, batch_size=7)
    plans = np.stack([batches.plan_step(step) for step in range(256)])
    assert np.bincount(plans[:128, :, 0].flatten()).tolist() == [128] * 7
    assert len(np.unique(plans[..., 1:].reshape(-1, 2), axis=0)) == 256 * 7  # no augmentation seed repeats
    assert np.array_equal(build_batches(dataset, batch_size=7).plan_step(200), plans[200])


def test_bucket_padding_overhead_is_below_12_percent(dataset):
    sizes = np.array(COCO_SIZES * 10)
    batches = build_batches(
        replace(dataset, files=[""] * 120, sizes=sizes, starts=np.arange(121).clip(max=1)), batch_size=16
    )
    augmented = []
    for index, *seed_key in np.concatenate([batches.plan_step(step) for step in range(128)]):
        batches._seed_augmentation(*seed_key)
        augmented.append(batches.mapper.compute_output_size(*sizes[index].tolist()))
    pairs = np.reshape(augmented, (128, 8, 2, 2))  # step, process, image, side
    padded = 2 * np.vectorize(BUCKETS.round_side)(pairs.max(2)).prod(-1)
    assert padded.sum() / pairs.prod(-1).sum() < 1.12
    assert abs(np.corrcoef(padded.sum(1), np.arange(128))[0, 1]) < 0.3  # size is uncorrelated with the step


def test_micro_batches_are_padded_to_buckets(dataset):
    micro_batches = build_batches(dataset, batch_size=3).load_micro_batches(
        0, BoxTask(SigmoidBoxCoder()), micro_batch=2
    )
    assert [len(batch.images) for batch in micro_batches] == [2, 1]
    for batch in micro_batches:
        assert batch.images.shape[2:] == tuple(map(BUCKETS.round_side, batch.sizes.amax(0).tolist()))
        assert batch.targets.labels.shape[1] == 100


@pytest.mark.parametrize("group_by_shape", [False, True])
def test_batches_depend_only_on_seed_and_step_and_cover_each_epoch(shapes_dataset, group_by_shape):
    def create_batches(**options):
        options = dict(batch_size=2, seed=0, group_by_shape=group_by_shape) | options
        dataset = open_dataset(str(shapes_dataset / "train.json"))
        return TrainingBatches([dataset], lambda record: (record["image_id"], np.random.rand()), **options)

    all_batches = create_batches()
    steps = [all_batches[step] for step in range(7 * 32)]
    assert np.bincount([image for batch in steps for image, _ in batch]).tolist() == [0] + [64] * 7
    assert len({random_value for batch in steps for _, random_value in batch}) == 2 * len(steps)
    assert (
        create_batches(rank_slice=slice(0, 1))[50] + create_batches(rank_slice=slice(1, 2))[50]
        == steps[50]
        != create_batches(seed=1)[50]
    )


@pytest.mark.parametrize(("keep_empty", "expected"), [(True, {0, 1, 2, 3}), (False, {1, 3})])
def test_keep_empty_filters_and_counts_images_without_objects(keep_empty, expected, tmp_path, monkeypatch):
    exports.write_roboflow_coco(tmp_path, "", {f"{n}.jpg": [("no", 1, 1, 9, 9)] * (n % 2) for n in range(4)})
    log_messages = []
    monkeypatch.setattr("detr2proj.data.loader.logger.info", log_messages.append)
    batches = TrainingBatches([open_dataset(str(tmp_path))], dict, batch_size=4, seed=0, keep_empty=keep_empty)
    assert {record["image_id"] for record in batches[0]} == expected
    assert log_messages == [f"{'Keeping' if keep_empty else 'Dropping'} 2 training images without objects."]
