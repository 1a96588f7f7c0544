"""The automatic validation split, and the history of the images that a model was trained on."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from ..errors import UserError
from .dataset import DetectionDataset

_ROBOFLOW_COPY = re.compile(r"(.+)\.rf\.[0-9a-zA-Z]{16,}\.\w+")  # group 1 identifies the source image
_COMPRESSED_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif")
_TAIL_BYTES = 4096


def compute_fingerprint(file: str) -> tuple[int, int]:
    """Returns hashes of the file's content and of its source image. Images are duplicates if either hash matches.

    For compressed formats, only the length and the last `_TAIL_BYTES` are hashed, to avoid reading COCO's 19 GB.
    """
    with open(file, "rb") as stream:
        length = stream.seek(0, 2)
        stream.seek(max(length - _TAIL_BYTES, 0) if file.lower().endswith(_COMPRESSED_SUFFIXES) else 0)
        content_hash = hash_bytes(length.to_bytes(8) + stream.read())
    roboflow_match = _ROBOFLOW_COPY.fullmatch(Path(file).name) if ".rf." in file else None
    return content_hash, hash_bytes(roboflow_match[1].encode(errors="replace")) if roboflow_match else content_hash


def hash_bytes(content: bytes) -> int:
    return int.from_bytes(blake2b(content, digest_size=8).digest()) >> 1  # uniform over non-negative int64


def find_shared_images(dataset: DetectionDataset, fingerprints: np.ndarray) -> np.ndarray:
    """Returns a mask of the images in `dataset` whose content hash or source image hash is in `fingerprints`."""
    return np.isin(dataset.fingerprints, fingerprints).any(1)


def _create_empty_fingerprints() -> np.ndarray:
    return np.empty(0, np.int64)


@dataclass(frozen=True)
class SplitHistory:
    """Fingerprints of the training and held-out images of a model, including the runs that it was fine-tuned from."""

    training: np.ndarray = field(default_factory=_create_empty_fingerprints)
    held_out: np.ndarray = field(default_factory=_create_empty_fingerprints)
    # True for runs started with release 0.1: they keep its permutation-based split and duplicate annotations.
    by_permutation: bool = False

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "SplitHistory":
        return cls(state["training"].numpy(), state["held_out"].numpy(), state["by_permutation"])

    def to_state(self) -> dict[str, Any]:
        return {
            name: torch.tensor(value) if isinstance(value, np.ndarray) else value for name, value in vars(self).items()
        }

    def add_datasets(
        self, training: Sequence[DetectionDataset], held_out: Sequence[DetectionDataset]
    ) -> "SplitHistory":
        def merge_fingerprints(existing: np.ndarray, datasets: Sequence[DetectionDataset]) -> np.ndarray:
            return np.unique(np.concatenate([existing, *(dataset.fingerprints.ravel() for dataset in datasets)]))

        return SplitHistory(
            merge_fingerprints(self.training, training),
            merge_fingerprints(self.held_out, held_out),
            self.by_permutation,
        )


def choose_hold_out(dataset: DetectionDataset, fraction: float, history: SplitHistory) -> np.ndarray:
    """Returns a mask of the held-out images. It is based on per-image hashes, so adding images reassigns none."""
    if len(dataset) < 2 or not 0 < fraction < 1:
        raise UserError(
            f"'{dataset.name}' has no validation split, and {fraction:.0%} of its images cannot be held out. "
            "Pass --val-data."
        )
    if history.by_permutation:
        order = np.random.RandomState(0).permutation(np.argsort(dataset.files))
        return np.isin(np.arange(len(order)), order[: min(max(1, round(fraction * len(order))), len(order) - 1)])

    group_indices = _group_duplicates(dataset.fingerprints)
    sort_keys = np.ones(group_indices.max() + 1)
    np.minimum.at(sort_keys, group_indices, dataset.fingerprints[:, 1] / 2**63)
    sort_keys[group_indices[find_shared_images(dataset, history.held_out)]] = -1
    sort_keys[group_indices[find_shared_images(dataset, history.training)]] = np.inf
    if len(sort_keys) < 2 or np.isinf(sort_keys).all():
        cause = "are copies of one image" if len(sort_keys) < 2 else "were used to train MODEL.WEIGHTS"
        raise UserError(f"'{dataset.name}' has no validation split, and all its images {cause}. Pass --val-data.")
    held_out = sort_keys < fraction
    held_out[sort_keys.argmin()] = True  # both splits get at least one image, even in a small data set
    held_out[sort_keys.argsort(kind="stable")[-1]] = False
    return held_out[group_indices]


def _group_duplicates(fingerprints: np.ndarray) -> np.ndarray:
    """Returns a group index per image. Groups are the connected components of images with a common fingerprint."""
    keys, nodes = np.unique(fingerprints, return_inverse=True)
    edges = coo_array((np.ones(len(nodes)), (nodes[:, 0], nodes[:, 1])), shape=(len(keys), len(keys)))
    return connected_components(edges, directed=False)[1][nodes[:, 0]]
