"""DINO's contrastive denoising: noised ground-truth queries, to be reconstructed or classified as background."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from ..boxes import compute_logit, convert_from_corners, convert_to_corners
from ..layers import create_embedding_table
from ..structures import Assignment, Queries, QueryGroup, Targets


class Denoising(nn.Module):
    """Appends G blocks of m positive and then m negative slots, where m is the largest object count per image.

    There are always 2 * max(num_pairs, N) slots, so no shape depends on m. Trailing slots are inactive.

    num_pairs: the approximate number of positives, and of negatives, per image.
    label_noise: twice the probability that a label is resampled, as in the official code.
    negative_shift: the extra corner displacement of negatives, in half box sizes.
    padding_value: every box coordinate of a slot without an object.
    """

    needs = frozenset({"reference", "position_from_reference"})
    slots_per_object = 2  # in each block

    def __init__(
        self,
        *,
        dim: int,
        num_channels: int,
        num_pairs: int,
        label_noise: float,
        box_noise: float,
        eps: float,
        negative_shift: float = 1.0,
        padding_value: float = 0.5,
    ) -> None:
        super().__init__()
        self.num_pairs, self.label_noise, self.box_noise, self.eps = num_pairs, label_noise, box_noise, eps
        self.negative_shift, self.padding_value = negative_shift, padding_value
        self.label_embedding = create_embedding_table(num_channels, dim)

    def _add_label_noise(self, labels: Tensor) -> Tensor:
        redraw = torch.rand(labels.shape, device=labels.device) < self.label_noise / 2
        return torch.where(redraw, torch.randint_like(labels, len(self.label_embedding)), labels)

    def _add_box_noise(self, boxes: Tensor, is_negative: Tensor) -> Tensor:
        """Moves the corners of `boxes` [B, slots, 4] by under half the box size, or further where `is_negative`."""
        distance = torch.rand_like(boxes) + self.negative_shift * is_negative[:, None]
        sign = torch.randint_like(boxes, 2) * 2 - 1
        corners = convert_to_corners(boxes) + sign * distance * self.box_noise * boxes[..., 2:].tile(2) / 2
        return compute_logit(convert_from_corners(corners.clamp(0, 1)), self.eps).sigmoid()

    def forward(self, queries: Queries, targets: Targets) -> Queries:
        assert queries.reference is not None
        slot = torch.arange(
            self.slots_per_object * max(self.num_pairs, targets.labels.shape[1]), device=targets.counts.device
        )
        max_count = targets.counts.max()
        object_count = max_count.clamp(min=1)
        block_count = (self.num_pairs // object_count).clamp(min=1)
        block_index, target = slot // (self.slots_per_object * object_count), slot % object_count
        is_negative = slot // object_count % self.slots_per_object == 1
        active = (block_index < block_count) & (max_count > 0)
        has_target = active & (target < targets.counts[:, None])  # [B, slots]

        labels = self._add_label_noise(targets.labels.index_select(1, target))
        content = nn.functional.embedding(labels, self.label_embedding) * has_target[..., None]
        boxes = self._add_box_noise(targets.boxes.index_select(1, target), is_negative)
        # Point references take only the box centres.
        reference = torch.where(has_target[..., None], boxes, self.padding_value)[..., : queries.reference.shape[-1]]

        query, valid = slot.expand_as(has_target)[None], (has_target & ~is_negative)[None]
        assignment = Assignment(query, target.expand_as(has_target), valid, active, is_fixed=True)
        start = queries.content.shape[1]
        span = slice(start, start + len(slot))
        group = QueryGroup("dn", span, block_count, assignment, attends_to_main=True, block_index=block_index)
        return replace(
            queries,
            content=torch.cat([queries.content, content], 1),
            reference=torch.cat([queries.reference, reference], 1),
            groups=(*queries.groups, group),
        )


class PositiveDenoising(Denoising):
    """Mask DINO's denoising, based on DN-DETR: no negative queries, and noise on each box's centre and size."""

    slots_per_object = 1

    def _add_box_noise(self, boxes: Tensor, is_negative: Tensor) -> Tensor:
        scale = self.box_noise * torch.cat([boxes[..., 2:] / 2, boxes[..., 2:]], -1)
        return compute_logit(boxes + (2 * torch.rand_like(boxes) - 1) * scale, self.eps).sigmoid()
