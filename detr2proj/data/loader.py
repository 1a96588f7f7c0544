"""Data loaders. A training batch depends only on the seed and step, so prefetching and resuming do not affect it."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import batched
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from detectron2.utils import comm
from torch.utils.data import ConcatDataset, Dataset

from ..core.structures import Batch
from ..errors import UserError
from ..modeling.tasks.collate import ShapeBuckets
from ..modeling.tasks.task import Task
from ..modeling.validation import has_mask_head, uses_cameras
from .dataset import DetectionDataset
from .mapper import DetrDatasetMapper
from .multi_view.mapper import MultiViewMapper
from .multi_view.nuscenes import CAMERAS
from .workers import BatchLoader

logger = logging.getLogger(__name__)

_GROUPING_STEPS = 32  # window size, in steps, for grouping images by aspect ratio
_SORTING_STEPS = 128  # window size, in steps, for sorting images by augmented size when shape buckets are used
_MAX_TEST_IMAGES, _MAX_TEST_PIXELS = 8, 4_400_000  # per evaluation batch on CUDA; four images of 800x1333
_ORDER, _GROUPING, _AUGMENTATION = range(3)  # ids of independent RNG streams derived from one seed


def compute_repeat_factors(datasets: Sequence[DetectionDataset], threshold: float) -> np.ndarray:
    """Returns LVIS's repeat factor per image: sqrt(threshold / f), for the image fraction f of its rarest class."""
    starts = np.cumsum([0, *map(len, datasets)])
    pairs = [
        np.column_stack([dataset.image_indices + start, dataset.labels])[~dataset.crowd]
        for dataset, start in zip(datasets, starts, strict=False)
    ]
    images, labels = np.unique(np.concatenate(pairs), axis=0).T
    factors = np.ones(starts[-1])
    np.maximum.at(factors, images, np.sqrt(threshold * starts[-1] / np.bincount(labels)[labels]))
    return factors


class TrainingBatches(Dataset):
    """Item `step` is this rank's slice of the batch for that step.

    final_stage: the first step of the last stage, and the mapper that then replaces `mapper`.
    repeat_threshold: images of a class that is in a smaller fraction of the images are repeated within an epoch.
    """

    def __init__(
        self,
        datasets: Sequence[DetectionDataset],
        mapper: DetrDatasetMapper,
        *,
        batch_size: int,
        seed: int,
        rank_slice: slice = slice(None),
        keep_empty: bool = True,
        group_by_shape: bool = False,
        buckets: ShapeBuckets | None = None,
        final_stage: tuple[int, DetrDatasetMapper] | None = None,
        repeat_threshold: float = 0.0,
    ) -> None:
        self.records: ConcatDataset = ConcatDataset(datasets)
        self.mapper, self.batch_size, self.seed, self.rank_slice = mapper, batch_size, seed, rank_slice
        has_objects = np.concatenate([dataset.has_objects for dataset in datasets])
        if not has_objects.any():
            raise UserError(f"'{datasets[0].name}' has no training objects. Annotations with iscrowd set are excluded.")
        if empty_image_count := int((~has_objects).sum()):
            logger.info(
                f"{'Keeping' if keep_empty else 'Dropping'} {empty_image_count} training images without objects."
            )
        self.usable_indices = np.flatnonzero(has_objects | keep_empty)
        factors = compute_repeat_factors(datasets, repeat_threshold) if repeat_threshold else np.ones(len(has_objects))
        self.cumulative_factors, self.final_stage = factors[self.usable_indices].cumsum(), final_stage
        self.epoch_length = int(self.cumulative_factors[-1])
        self.sizes, self.buckets = np.concatenate([dataset.sizes for dataset in datasets]), buckets
        heights, widths = self.sizes.T
        self.log_aspect_ratios = np.log2(widths / heights).round(1) if group_by_shape else None
        self._sorted_windows: dict[int, np.ndarray] = {}
        self._epochs: dict[int, np.ndarray] = {}

    def _get_epoch(self, epoch: int) -> np.ndarray:
        """Returns the image indices of `epoch`. Systematic sampling rounds each repeat factor up or down."""
        if epoch not in self._epochs:
            rng = np.random.default_rng([self.seed, _ORDER, epoch])
            points = rng.permutation(self.epoch_length) + 0.999 * rng.random()
            self._epochs = {epoch: self.usable_indices[self.cumulative_factors.searchsorted(points, "right")]}
        return self._epochs[epoch]

    def _get_mapper(self, step: int) -> DetrDatasetMapper:
        return self.final_stage[1] if self.final_stage and step >= self.final_stage[0] else self.mapper

    def _sample_indices(self, first_step: int, step_count: int) -> np.ndarray:
        length, start = self.epoch_length, first_step * self.batch_size
        positions = (divmod(position, length) for position in range(start, start + step_count * self.batch_size))
        return np.array([self._get_epoch(epoch)[offset] for epoch, offset in positions])

    def get_batch_indices(self, step: int) -> np.ndarray:
        if self.log_aspect_ratios is None:
            return self._sample_indices(step, 1)
        window, offset = divmod(step, _GROUPING_STEPS)
        indices = self._sample_indices(window * _GROUPING_STEPS, _GROUPING_STEPS)
        batches = indices[self.log_aspect_ratios[indices].argsort(kind="stable")].reshape(_GROUPING_STEPS, -1)
        return np.random.default_rng([self.seed, _GROUPING, window]).permutation(batches)[offset]

    def plan_step(self, step: int) -> np.ndarray:
        """Returns [batch_size, 3]: each image's index, and the step and batch slot that seed its augmentation."""
        if self.buckets is None:
            return np.array([(index, step, slot) for slot, index in enumerate(self.get_batch_indices(step))])
        window, offset = divmod(step, _SORTING_STEPS)
        if window not in self._sorted_windows:
            self._sorted_windows = {window: self._sort_window(window, self.buckets)}
        return self._sorted_windows[window][offset]

    def _sort_window(self, window: int, buckets: ShapeBuckets) -> np.ndarray:
        """Sorts a window's images by augmented size, splits them into batches, and shuffles the batches."""
        first_step, plans, keys = window * _SORTING_STEPS, [], []
        for position, index in enumerate(
            self._sample_indices(first_step, _SORTING_STEPS), first_step * self.batch_size
        ):
            plans.append((index, *divmod(position, self.batch_size)))
            self._seed_augmentation(*plans[-1][1:])
            mapper = self._get_mapper(plans[-1][1])
            height, width = map(buckets.round_side, mapper.compute_output_size(*self.sizes[index].tolist()))
            short, long = sorted((height, width))
            # The long side's sort direction alternates per short side, so adjacent images have similar sizes.
            order = (short, long if short // buckets.size_multiple % 2 else -long)
            keys.append((height > width, *order))
        steps = np.array(plans)[np.lexsort(np.array(keys).T[::-1])].reshape(_SORTING_STEPS, self.batch_size, 3)
        return np.random.default_rng([self.seed, _GROUPING, window]).permutation(steps)

    def _seed_augmentation(self, step: int, slot: int) -> None:
        np.random.seed([self.seed, _AUGMENTATION, step, slot])  # Detectron2's augmentations use the global RNG

    def __getitem__(self, step: int) -> list[dict[str, Any]]:
        return self.load_records(step, self.rank_slice)

    def load_records(self, step: int, rank_slice: slice) -> list[dict[str, Any]]:
        batch = []
        for index, *seed_key in self.plan_step(step)[rank_slice]:
            self._seed_augmentation(*seed_key)
            mapper = self._get_mapper(seed_key[0])
            sample = mapper(self.records[index])
            for compose in getattr(mapper, "compositions", ()):
                sample = compose(sample, partial(self._load_random_sample, mapper))
            batch.append(sample)
        return batch

    def _load_random_sample(self, mapper: DetrDatasetMapper) -> dict[str, Any]:
        return mapper(self.records[np.random.choice(self.usable_indices)])

    def load_micro_batches(self, step: int, task: Task, micro_batch: int) -> list[Batch]:
        """Collates item `step` into batches of `micro_batch` images, or into one batch if `micro_batch` is 0."""
        records = self[step]
        return [task.collate_records(chunk, self.buckets) for chunk in batched(records, micro_batch or len(records))]


def build_mapper(cfg: CfgNode, is_train: bool, strong: bool = True) -> DetrDatasetMapper:
    return (MultiViewMapper if uses_cameras(cfg) else DetrDatasetMapper)(cfg, is_train=is_train, strong=strong)


def build_training_batches(cfg: CfgNode, datasets: Sequence[DetectionDataset]) -> TrainingBatches:
    images_per_rank = cfg.SOLVER.IMS_PER_BATCH // comm.get_world_size()
    mapper, final_mapper = (build_mapper(cfg, is_train=True, strong=strong) for strong in (True, False))
    final_mapper.share_cache(mapper)
    return TrainingBatches(
        [dataset.remap_classes(cfg.MODEL.DETR.CLASS_NAMES) for dataset in datasets],
        mapper,
        batch_size=cfg.SOLVER.IMS_PER_BATCH,
        seed=cfg.SEED,
        rank_slice=slice(comm.get_rank() * images_per_rank, (comm.get_rank() + 1) * images_per_rank),
        keep_empty=not cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS,
        group_by_shape=cfg.DATALOADER.ASPECT_RATIO_GROUPING,
        buckets=ShapeBuckets.from_config(cfg),
        final_stage=(round((1 - cfg.INPUT.FINAL_STAGE_FRACTION) * cfg.SOLVER.MAX_ITER), final_mapper),
        repeat_threshold=cfg.DATALOADER.REPEAT_THRESHOLD,
    )


def build_train_loader(
    cfg: CfgNode, datasets: Sequence[DetectionDataset], task: Task, first_step: int = 0
) -> BatchLoader:
    batches = build_training_batches(cfg, datasets)
    load_step = partial(batches.load_micro_batches, task=task, micro_batch=cfg.SOLVER.MICRO_BATCH)
    return build_loader(cfg, load_step, range(first_step, cfg.SOLVER.MAX_ITER))


def build_test_loader(cfg: CfgNode, dataset: DetectionDataset) -> BatchLoader:
    """Returns a loader whose batches contain images of equal input size, so results do not depend on padding.

    A rank may receive no batches.
    """
    mapper = build_mapper(cfg, is_train=False)
    if cfg.INPUT.TILE_SIZE:  # `TiledDetector` resizes each tile
        mapper = DetrDatasetMapper(False, augmentations=[], apply_exif=mapper.apply_exif, bit_depth=mapper.bit_depth)
    indices_by_size = defaultdict(list)
    for index, size in enumerate(dataset.sizes.tolist()):
        indices_by_size[mapper.compute_output_size(*size)].append(index)
    groups = sorted(
        group
        for (height, width), indices in indices_by_size.items()
        for group in batched(
            indices, _choose_test_batch_size(cfg, height * width * (len(CAMERAS) if uses_cameras(cfg) else 1))
        )
    )
    load_group = partial(_load_group, dataset, mapper, groups)
    return build_loader(cfg, load_group, range(comm.get_rank(), len(groups), comm.get_world_size()))


def _choose_test_batch_size(cfg: CfgNode, pixel_count: int) -> int:
    if cfg.TEST.IMS_PER_BATCH > 0:
        return cfg.TEST.IMS_PER_BATCH
    if not cfg.MODEL.DEVICE.startswith("cuda") or has_mask_head(cfg):  # masks have the original image's size
        return 1
    return min(max(_MAX_TEST_PIXELS // pixel_count, 1), _MAX_TEST_IMAGES)


def _load_group(
    dataset: DetectionDataset, mapper: DetrDatasetMapper, groups: Sequence[Sequence[int]], group_index: int
) -> list[dict[str, Any]]:
    return [mapper(dataset[index]) for index in groups[group_index]]


def build_loader(cfg: CfgNode, load_batch: Callable[[int], list[Any]], indices: range) -> BatchLoader:
    return BatchLoader(load_batch, indices, cfg.DATALOADER.NUM_WORKERS, pin_memory=cfg.MODEL.DEVICE.startswith("cuda"))
