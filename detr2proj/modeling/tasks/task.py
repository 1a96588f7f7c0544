"""The interface between Detectron2's records and the network's tensors."""

from typing import Any, Protocol

from ...core.boxes import BoxCoder
from ...core.postprocess import Detections
from ...core.structures import Batch
from .collate import Records, ShapeBuckets


class Task(Protocol):
    """A task has no parameters and can be pickled, so that loader workers can hold it."""

    @property
    def metrics(self) -> tuple[str, ...]:
        """Returns the evaluator names, such as `("bbox",)`. The first metric's AP or PQ selects `model_best.pth`."""

    @property
    def box_coder(self) -> BoxCoder: ...

    def collate_records(self, records: Records, buckets: ShapeBuckets | None) -> Batch:
        """Collates `records` into a `Batch`, which has targets if `records` have annotations."""

    def build_outputs(self, detections: Detections, records: Records) -> list[dict[str, Any]]:
        """Returns Detectron2's output for each of `records`, in the pixel coordinates of the original image."""
