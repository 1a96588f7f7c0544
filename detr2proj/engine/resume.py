"""Finds the checkpoint to resume from, and checks that it is compatible with the config and the data."""

import logging
import re
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from detectron2.config import CfgNode

from ..checkpoint import Weights, read_detector
from ..checkpoint.checkpointer import list_checkpoints
from ..config_validation import list_ignored_keys
from ..data.catalog import DataSource
from ..data.dataset import DetectionDataset
from ..data.multi_view.nuscenes import MultiViewDataset
from ..data.splits import SplitHistory
from ..errors import UnreadableCheckpoint, UserError

logger = logging.getLogger(__name__)

# Keys that may change on resume: paths, device, speed, run length and evaluation. Data is compared by checksum.
_MUTABLE_KEYS = re.compile(
    r"OUTPUT_DIR|CUDNN_BENCHMARK|DATASETS\.|TEST\.|INPUT\.(\w+_TEST|SIZE_MULTIPLE)|DATALOADER\.(NUM_WORKERS|CACHE_IMAGES)"
    r"|MODEL\.((SKIP_)?WEIGHTS|DEVICE|PRECISION|COMPILE|CUDA_GRAPHS|RECOMPUTE_ACTIVATIONS|ROI_HEADS|DETR\.QUERIES\.GROW)"
    r"|SOLVER\.(MAX_ITER|MIN_ITER|MAX_MEGAPIXELS|STEPS|MICRO_BATCH|CHECKPOINT|AMP\.)"
)


def read_last_checkpoint(output_directory: Path) -> Weights | None:
    """Returns the newest readable checkpoint, or None if `output_directory` has no checkpoint."""
    paths = list_checkpoints(output_directory)
    for path in paths:
        try:
            return read_detector(str(path))
        except UnreadableCheckpoint as error:
            if path == paths[-1]:
                raise
            logger.warning(f"{error} Trying the previous checkpoint.")
    return None


def compute_data_checksum(datasets: Sequence[DetectionDataset]) -> int:
    arrays = [x for d in datasets for x in (d.sizes, d.starts, d.boxes, d.labels, d.crowd)]
    arrays += [dataset.masks.checksums for dataset in datasets if dataset.masks is not None]
    arrays += [dataset.lidar_to_image.round(4) for dataset in datasets if isinstance(dataset, MultiViewDataset)]
    return zlib.crc32(b"".join(x.tobytes() for x in arrays))


def read_split_history(cfg: CfgNode, weights: Weights, names: Sequence[str], strict: bool = False) -> SplitHistory:
    """Returns the known training and held-out images of `weights`.

    A checkpoint of release 0.1 does not store them. Its split is recomputed if one of the data sets `names` equals
    its training set. If that set has changed, `strict` raises `UserError`.
    """
    if "split" in weights.contents:
        return replace(SplitHistory.from_state(weights.contents["split"]), by_permutation=False)
    fraction, train_names = weights.settings.get("DATASETS.HOLD_OUT", 0.0), weights.settings.get("DATASETS.TRAIN", ())
    checksum = weights.contents.get("trainer", {}).get("data_checksum")
    for name in names if fraction and len(train_names) == 1 else ():
        source = DataSource(name, cfg.INPUT.APPLY_EXIF)
        if "val" in source.splits and len(source.splits) > 1:
            continue
        is_same_path = Path(name).resolve() == Path(train_names[0]).resolve()
        with suppress(UserError):
            history = SplitHistory(by_permutation=True)
            training, held_out = (source.open_dataset(role, fraction, history) for role in ("train", "val"))
            has_same_name = Path(train_names[0]).name in Path(name).resolve().parts[-2:]
            if has_same_name if checksum is None else compute_data_checksum([training]) == checksum:
                return SplitHistory().add_datasets([training], [held_out])
        if strict and is_same_path:
            raise UserError(
                f"'{name}' has changed since '{weights.source}' trained on it, and that checkpoint does not store "
                "which images were held out. Pass --val-data with images that it has not trained on."
            )
    return SplitHistory()


def check_resume_compatibility(cfg: CfgNode, checkpoint: Weights, datasets: Sequence[DetectionDataset]) -> None:
    if "trainer" not in checkpoint.contents:
        raise UserError(
            f"'{checkpoint.source}' has no trainer state, so it cannot be resumed. Use it as MODEL.WEIGHTS."
        )
    ignored_keys = list_ignored_keys(cfg)
    differences = checkpoint.list_differences(cfg, lambda key: not (_MUTABLE_KEYS.match(key) or key in ignored_keys))
    if checkpoint.contents["trainer"]["data_checksum"] != compute_data_checksum(datasets):
        differences.append(f"the annotations in DATASETS.TRAIN {list(cfg.DATASETS.TRAIN)} differ from the checkpoint's")
    if (completed_steps := checkpoint.contents["iteration"] + 1) > cfg.SOLVER.MAX_ITER:
        differences.append(
            f"SOLVER.MAX_ITER is {cfg.SOLVER.MAX_ITER}, but the checkpoint has completed {completed_steps} steps"
        )
    if differences:
        remedy = "Restore those settings, or start a new run with this file as MODEL.WEIGHTS and another OUTPUT_DIR."
        raise UserError("\n  ".join([f"Cannot resume from '{checkpoint.source}':", *differences]) + f"\n{remedy}")
