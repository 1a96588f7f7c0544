"""Merges the masks of one image's high-scoring queries into a panoptic segmentation."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from .instances import ImageSizes, resize_logits

# Detectron2's format: a map of segment ids, where 0 is void, and one record per segment.
PanopticSegmentation = tuple[Tensor, list[dict[str, Any]]]

_MIN_AREA = 5  # the minimum segment area in `merge_masks_by_logit`, in pixels, as in DETR
_TEMPERATURE, _MIN_VISIBLE_FRACTION = 0.06, 0.8  # parameters of `merge_masks_by_score`, as in Mask DINO


class PanopticMerge(Protocol):
    def __call__(
        self, logits: Tensor, probabilities: Tensor, is_stuff: Sequence[bool], sizes: ImageSizes
    ) -> PanopticSegmentation:
        """Merges mask `logits` [M, h, w] with class `probabilities` [M, C], where M >= 1.

        `is_stuff` contains one flag per class.
        """


def _compute_pixel_argmax(maps: Sequence[Tensor]) -> Tensor:
    """Returns the per-pixel argmax over `maps`; ties select the lowest index. Unlike `argmax`, reads are contiguous."""
    maximum, indices = maps[0], torch.zeros_like(maps[0], dtype=torch.int32)
    for index, values in enumerate(maps[1:], 1):
        indices.masked_fill_(values > maximum, index)
        maximum = torch.maximum(maximum, values)
    return indices


def _map_stuff_to_first_query(classes: Sequence[int], is_stuff: Sequence[bool]) -> list[int]:
    """Returns one index per query: the first query of the same class for stuff, and the query itself for things."""
    return [classes.index(label) if is_stuff[label] else index for index, label in enumerate(classes)]


def _describe_segments(ids: Tensor, classes: Sequence[int], is_stuff: Sequence[bool]) -> PanopticSegmentation:
    areas = ids.flatten().bincount(minlength=len(classes) + 1).tolist()
    return ids, [
        {"id": id_, "category_id": label, "isthing": not is_stuff[label], "area": areas[id_]}
        for id_, label in enumerate(classes, 1)
    ]


def merge_masks_by_logit(
    logits: Tensor, probabilities: Tensor, is_stuff: Sequence[bool], sizes: ImageSizes
) -> PanopticSegmentation:
    """Assigns each pixel to the query with the largest value in `logits`, as in DETR.

    Queries whose segments have fewer than `_MIN_AREA` pixels are removed, and the assignment is repeated.
    As in the official code, the first pass assigns all pixels of a stuff class to the first query of that class, so
    the other queries of that class are removed.
    """
    maps = [mask for chunk in resize_logits(logits, sizes._replace(output=sizes.input)) for mask in chunk]
    classes = probabilities.argmax(-1).tolist()
    segment_query_indices = torch.tensor(
        _map_stuff_to_first_query(classes, is_stuff), dtype=torch.int32, device=logits.device
    )
    indices = segment_query_indices[_compute_pixel_argmax(maps)]
    while True:
        ids = F.interpolate(indices[None, None].float(), sizes.output, mode="nearest-exact")[0, 0].int() + 1
        ids, segments = _describe_segments(ids, classes, is_stuff)
        kept = [index for index, segment in enumerate(segments) if segment["area"] >= _MIN_AREA]
        if len(kept) == len(maps):
            return ids, segments
        if not kept:
            return torch.zeros_like(ids), []
        maps, classes = [maps[index] for index in kept], [classes[index] for index in kept]
        indices = _compute_pixel_argmax(maps)


def merge_masks_by_score(
    logits: Tensor, probabilities: Tensor, is_stuff: Sequence[bool], sizes: ImageSizes
) -> PanopticSegmentation:
    """Assigns each pixel to the query with the largest product of class score and mask probability, as in Mask DINO.

    A pixel outside the assigned query's mask is void.
    A query whose assigned area is below 80% of its mask area is removed, and its pixels become void.
    """
    scores, classes = (probabilities / _TEMPERATURE).softmax(-1).max(-1)
    maximum = logits.new_full(sizes.output, -1)
    assigned_queries, mask_areas = torch.zeros_like(maximum, dtype=torch.int32), []
    is_covered = torch.zeros_like(maximum, dtype=torch.bool)
    for index, mask in enumerate(mask for chunk in resize_logits(logits, sizes) for mask in chunk):
        values, is_inside = scores[index] * mask.sigmoid(), mask >= 0
        is_larger = values > maximum
        assigned_queries.masked_fill_(is_larger, index)
        maximum, is_covered = torch.maximum(maximum, values), (is_larger & is_inside) | (~is_larger & is_covered)
        mask_areas.append(is_inside.count_nonzero())
    assigned_areas, covered_areas = (
        pixels.bincount(minlength=len(logits)) for pixels in (assigned_queries.flatten(), assigned_queries[is_covered])
    )
    is_kept = (covered_areas > 0) & (assigned_areas / torch.stack(mask_areas) >= _MIN_VISIBLE_FRACTION)

    kept_classes = classes[is_kept].tolist()
    segment_query_indices = _map_stuff_to_first_query(kept_classes, is_stuff)
    segment_queries = sorted(set(segment_query_indices))
    id_by_query = assigned_queries.new_zeros(len(logits))
    id_by_query[is_kept] = assigned_queries.new_tensor(
        [segment_queries.index(query_index) + 1 for query_index in segment_query_indices]
    )
    segment_classes = [kept_classes[index] for index in segment_queries]
    return _describe_segments(id_by_query[assigned_queries] * is_covered, segment_classes, is_stuff)
