"""Detectron2's checkpointer, with strict loading and atomic saving."""

import logging
import math
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import CfgNode
from torch import nn

from ..errors import UnreadableCheckpoint, UserError
from ..outputs import rename_existing
from .files import open_atomic_writer, read_file
from .loading import load_detector, load_for_training
from .weights import FORMAT_VERSION, Weights, read_detector, read_weights

logger = logging.getLogger(__name__)


def list_checkpoints(directory: Path) -> list[Path]:
    """Returns the path that `last_checkpoint` names, then the earlier numbered checkpoints, newest first."""
    numbered_paths = sorted(directory.glob(f"model_{'[0-9]' * 7}.pth"), reverse=True)
    tag_path = directory / "last_checkpoint"
    if tag_path.is_file() and (last := directory / tag_path.read_text().strip()).is_file():
        return numbered_paths[numbered_paths.index(last) :] if last in numbered_paths else [last, *numbered_paths]
    return [*directory.glob("model_final.pth"), *numbered_paths]


class BestResult(NamedTuple):
    score: float = -math.inf
    iteration: int = -1


class DetrCheckpointer(DetectionCheckpointer):
    def __init__(self, model: nn.Module, cfg: CfgNode, **checkpointables: Any) -> None:
        super().__init__(model, cfg.OUTPUT_DIR, **checkpointables)
        self.cfg = cfg
        self.metadata: dict[str, Any] = {}  # stored in every checkpoint

    def load(self, path: str, checkpointables: list[str] | None = None) -> dict[str, Any]:
        """Loads the detector at `path`, which must match the model exactly, then the state of `checkpointables`."""
        weights = read_detector(str(path))
        load_detector(self.model, self.cfg, weights)
        for key in self.checkpointables if checkpointables is None else checkpointables:
            if key in weights.contents:
                self.checkpointables[key].load_state_dict(weights.contents[key])
        return weights.contents

    def load_initial_weights(self, path: str | Weights) -> None:
        """Loads a training run's initial weights from `path`. The optimiser state is never loaded."""
        if not path and self.cfg.MODEL.DETR.MASKS.FREEZE_DETECTOR:
            raise UserError(
                "MODEL.DETR.MASKS.FREEZE_DETECTOR requires a trained detector as MODEL.WEIGHTS, which is empty."
            )
        if not path:
            logger.warning(
                "MODEL.WEIGHTS is empty, so the whole model, including the backbone, is randomly initialised."
            )
            return
        weights = path if isinstance(path, Weights) else read_weights(str(path))
        logger.info(f"Starting from '{weights.source}' ({weights.origin}).")
        load_for_training(self.model, self.cfg, weights)

    def save(self, name: str, **extras: Any) -> None:
        if self.save_to_disk:
            self._write_checkpoint(
                name,
                self.model,
                {key: checkpointable.state_dict() for key, checkpointable in self.checkpointables.items()} | extras,
            )
            self.tag_last_checkpoint(f"{name}.pth")

    def save_best(self, model: nn.Module, score: float, **extras: Any) -> None:
        """Saves `model` as `model_best.pth`, without the trainer state, so a run cannot resume from it."""
        self._write_checkpoint("model_best", model, {"score": score} | extras)

    def store_threshold(self, threshold: float | None) -> None:
        """Adds the best score threshold to `model_final.pth`, which is saved before it is evaluated."""
        if self.save_to_disk and threshold is not None and (path := Path(self.save_dir, "model_final.pth")).exists():
            contents = read_file(path) | {"threshold": threshold}
            with open_atomic_writer(path) as file:
                torch.save(contents, file)

    def read_best_result(self) -> BestResult:
        """Returns the score and iteration in `model_best.pth`. Without that file the score is -inf.

        Renames the file if it is unreadable or was evaluated on another DATASETS.TEST.
        """
        if not (path := Path(self.save_dir, "model_best.pth")).exists():
            return BestResult()
        with suppress(UnreadableCheckpoint):
            best = read_weights(str(path))
            if not best.list_differences(self.cfg, lambda key: key == "DATASETS.TEST"):
                return BestResult(best.contents["score"], best.contents["iteration"])
        rename_existing(path, "The existing model_best.pth is unreadable or was evaluated on other data. It")
        return BestResult()

    def prune_checkpoints(self, keep_count: int) -> None:
        """Deletes all but the last `keep_count` numbered checkpoints; 0 keeps them all."""
        if self.save_to_disk and keep_count > 0:
            for path in list_checkpoints(Path(self.save_dir))[keep_count:]:
                path.unlink()

    def _write_checkpoint(self, name: str, model: nn.Module, extras: dict[str, Any]) -> None:
        contents = {
            "format_version": FORMAT_VERSION,
            "model": {key: tensor.contiguous() for key, tensor in model.state_dict().items()},
            "config": self.cfg.dump(),
            "class_names": list(self.cfg.MODEL.DETR.CLASS_NAMES),
        }
        path = Path(self.save_dir, f"{name}.pth")
        logger.info(f"Saving a checkpoint to {path}")
        path.parent.mkdir(parents=True, exist_ok=True)
        with open_atomic_writer(path) as file:
            torch.save(contents | self.metadata | extras, file)

    def tag_last_checkpoint(self, last_filename_basename: str) -> None:
        with open_atomic_writer(Path(self.save_dir, "last_checkpoint")) as file:
            file.write(last_filename_basename.encode())
