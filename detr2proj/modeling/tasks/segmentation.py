"""Instance and panoptic segmentation."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from detectron2.structures import Instances
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ...core.masks.instances import ImageSizes, compute_mask_crops, paste_mask_crops
from ...core.masks.panoptic import PanopticMerge, PanopticSegmentation
from ...core.postprocess import Detections, MaskInputs
from ...core.structures import Batch
from .box import BoxTask
from .collate import Records, ShapeBuckets

_MIN_TARGET_SLOTS = 16  # each unused slot allocates a full mask, so the minimum is lower than for boxes
_QUERIES_PER_CHUNK = 8  # bounds the memory of a convolutional mask head


@dataclass(frozen=True, kw_only=True)
class SegmentationTask(BoxTask):
    """Adds `pred_masks` to the instances and, if `merge` is set, also returns `panoptic_seg`.

    resize_mode: the interpolation mode from the input size to the original size.
    rescore: multiply each score by its mask's mean probability.
    is_stuff: one flag per class. Stuff classes produce panoptic segments but no instances.
    segment_threshold: a query is passed to `merge` if its largest class probability exceeds this value.
    """

    resize_mode: str
    rescore: bool
    is_stuff: tuple[bool, ...]
    merge: PanopticMerge | None = None
    segment_threshold: float = 1.0
    needs = frozenset({"masks"})

    @property
    def provides(self) -> frozenset[str]:
        return super().provides | {"mask_task"}

    def collate_records(self, records: Records, buckets: ShapeBuckets | None = None) -> Batch:
        batch = super().collate_records(records, buckets and replace(buckets, min_target_slots=_MIN_TARGET_SLOTS))
        if batch.targets is None:
            return batch
        masks = torch.zeros(*batch.targets.labels.shape, *batch.images.shape[2:], dtype=torch.bool)
        for destination, record in zip(masks, records, strict=True):
            source = record["instances"].gt_masks.tensor
            destination[: len(source), : source.shape[1], : source.shape[2]] = source
        return batch._replace(targets=batch.targets._replace(masks=masks))

    def build_outputs(self, detections: Detections, records: Records) -> list[dict[str, Any]]:
        outputs, canvas_size = [], self.compute_canvas_size(records)
        for index, output in enumerate(super().build_outputs(detections, records)):
            sizes = ImageSizes(canvas_size, tuple(records[index]["image"].shape[1:]), output["instances"].image_size)
            inputs = tree_map_only(Tensor, lambda tensor, row=index: tensor[row : row + 1], detections.mask_inputs)
            outputs.append(self._segment_image(output["instances"], detections.queries[index], inputs, sizes))
        return outputs

    def _segment_image(
        self, instances: Instances, queries: Tensor, inputs: MaskInputs, sizes: ImageSizes
    ) -> dict[str, Any]:
        is_thing = ~torch.tensor(self.is_stuff, device=queries.device)[instances.pred_classes]
        instances, (instance_queries, rows) = instances[is_thing], queries[is_thing].unique(return_inverse=True)
        probabilities = inputs.probabilities[0]
        segment_queries = (probabilities.amax(-1) > self.segment_threshold).nonzero()[:, 0]
        instance_logits, segment_logits = _decode_queries(inputs, instance_queries, segment_queries)

        crops, mask_scores = compute_mask_crops(instance_logits, sizes, self.resize_mode, self.rescore)
        instances.scores = instances.scores * mask_scores[rows]
        instances = instances[order := instances.scores.argsort(descending=True, stable=True)]
        instances.pred_masks = paste_mask_crops(
            [crops[row] for row in rows[order].tolist()], sizes.output, queries.device
        )
        if self.merge is None:
            return {"instances": instances}
        segmentation: PanopticSegmentation = (queries.new_zeros(sizes.output, dtype=torch.int32), [])
        if len(segment_queries):
            segmentation = self.merge(segment_logits, probabilities[segment_queries], self.is_stuff, sizes)
        return {"instances": instances, "panoptic_seg": segmentation}


def _decode_queries(inputs: MaskInputs, *query_lists: Tensor) -> tuple[Tensor, ...]:
    """Returns one image's mask logits [M, h, w] for each index tensor in `query_lists`. Decodes each query once."""
    queries, rows = torch.cat(query_lists).unique(return_inverse=True)
    chunks = [
        inputs.decoder.compute_logits(inputs.hidden[:, chunk], inputs.boxes[:, chunk])[0]
        for chunk in queries.split(_QUERIES_PER_CHUNK)
        if len(chunk)
    ]
    logits = torch.cat(chunks) if chunks else inputs.boxes.new_empty(0, 1, 1)
    return logits[rows].split([len(indices) for indices in query_lists])
