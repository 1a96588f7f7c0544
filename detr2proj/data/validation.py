"""Validates annotations against their images. Recoverable errors are corrected and counted; ambiguous ones raise."""

import logging
from collections import defaultdict

import numpy as np

from ..errors import UserError
from .dataset import DetectionDataset
from .formats.labels import Labels, normalise_id
from .images import read_header
from .mask_validation import pack_masks
from .splits import compute_fingerprint

logger = logging.getLogger(__name__)

_MAX_OVERFLOW_RATIO = 0.1  # fraction of the image side; a larger overflow is not just imprecise annotation


def validate_labels(labels: Labels, apply_exif: bool, with_masks: bool = False) -> DetectionDataset:
    names = list(labels.classes.values())
    if not labels.files or not names:
        raise UserError(f"'{labels.name}' has no {'classes' if labels.files else 'images'}.")
    if duplicate_names := [name for name in set(names) if names.count(name) > 1]:
        raise UserError(
            f"'{labels.name}' lists the class '{duplicate_names[0]}' more than once. Class names must be unique."
        )
    _report_similar_names(labels)
    sizes = _read_image_sizes(labels, apply_exif)
    objects = labels.objects[labels.objects["image"].argsort(kind="stable")]
    extents = sizes[objects["image"].astype(int), ::-1]  # the width and height of each object's image
    if labels.is_normalised:
        objects["box"] *= np.tile(extents, 2)
    objects = _validate_and_clip_boxes(labels, objects, extents)
    masks = None
    if with_masks:
        masks, has_area = pack_masks(labels, objects, sizes)
        masks, objects = masks[has_area], objects[has_area]

    # Classes are sorted by id (the name, in formats without ids), so labels do not depend on the record order.
    ids = list(labels.classes)
    keys = [key.zfill(20) if key.isdecimal() else key for key in map(normalise_id, ids)]
    order = sorted(range(len(ids)), key=keys.__getitem__)
    boxes, areas = objects["box"], objects["area"]
    return DetectionDataset(
        name=labels.name,
        classes={ids[label]: names[label] for label in order},
        files=labels.files,
        image_ids=labels.image_ids,
        sizes=sizes,
        starts=objects["image"].searchsorted(np.arange(len(sizes) + 1)),
        boxes=boxes.copy(),
        labels=np.argsort(order)[objects["label"].astype(int)],
        crowd=objects["crowd"] != 0,
        areas=np.where(areas > 0, areas, boxes[:, 2] * boxes[:, 3]),
        exclusions=objects["exclusion"].astype(np.int8),
        fingerprints=np.array([compute_fingerprint(file) for file in labels.files]),
        label_files=[*dict.fromkeys([*labels.sources, *labels.metadata_files])],
        notes=dict(+labels.notes),
        masks=masks,
        stuff_names=frozenset(labels.stuff_names),
    )


def _report_similar_names(labels: Labels) -> None:
    """Warns about class names that differ only in case: usually typos, but valid in a data set of letters."""
    names_by_casefold = defaultdict(list)
    for name in labels.classes.values():
        names_by_casefold[name.casefold()].append(name)
    for names in (names for names in names_by_casefold.values() if len(names) > 1):
        logger.warning(
            f"'{labels.name}' has the classes {names}, which differ only in case. They remain separate classes."
        )
        labels.notes["class names that differ only in case"] += len(names)


def _read_image_sizes(labels: Labels, apply_exif: bool) -> np.ndarray:
    headers = np.array([read_header(file) for file in labels.files])
    stored_sizes, orientations = headers[:, :2], headers[:, 2]
    sizes = np.where((orientations[:, None] >= 5) & apply_exif, stored_sizes[:, ::-1], stored_sizes)
    stated_sizes = np.array(labels.stated_sizes)
    for index in np.flatnonzero(((stated_sizes != sizes) & (stated_sizes > 0)).any(1))[:1]:
        (height, width), (stated_height, stated_width) = sizes[index], stated_sizes[index]
        remedy = "Correct the labels, or restore the image that was annotated."
        if orientations[index] >= 5 and (stated_width, stated_height) == (height, width):
            remedy = (
                f"The file has EXIF orientation {orientations[index]}. If the labels were drawn on the "
                f"{'raw pixels' if apply_exif else 'image as displayed'}, set INPUT.APPLY_EXIF {not apply_exif}."
            )
        raise UserError(
            f"'{labels.sources[index]}' specifies the size of '{labels.files[index]}' "
            f"as {stated_width}x{stated_height}, but it is {width}x{height}. {remedy}"
        )
    labels.notes[f"EXIF orientations {'applied' if apply_exif else 'ignored'}"] += int((orientations > 1).sum())
    return sizes


def _validate_and_clip_boxes(labels: Labels, objects: np.ndarray, extents: np.ndarray) -> np.ndarray:
    def reject_boxes(invalid_box_mask: np.ndarray, cause: str) -> None:
        for index in np.flatnonzero(invalid_box_mask)[:1]:
            box, image = (objects[name][index].round(3).tolist() for name in ("box", "image"))
            location = labels.format_location(objects[index])
            image_description = f"the {extents[index, 0]}x{extents[index, 1]} image '{labels.files[int(image)]}'"
            raise UserError(f"{location}: {cause}. The box [x, y, width, height] is {box}, in {image_description}.")

    top_left, size = objects["box"][:, :2], objects["box"][:, 2:]
    has_area = (size > 0).all(1)
    overflow = np.maximum(-top_left, top_left + size - extents)
    is_far_outside = has_area & (overflow > np.maximum(_MAX_OVERFLOW_RATIO * extents, 2)).any(1)
    is_outside = has_area & (overflow > 1).any(1)
    if not labels.is_normalised and (objects["box"] <= 1.01).all():
        reject_boxes(
            has_area & (extents.max(1) > 8), "the boxes appear to be normalised to [0, 1], but must be in pixels"
        )
    if not labels.is_normalised and (size >= top_left).all():
        area, area_if_corners = objects["area"], (size - top_left).prod(1)
        area_matches_corners = (
            (area > 0) & np.isclose(area, area_if_corners) & ~np.isclose(area, size.prod(1), rtol=0.1)
        )
        cause = "the boxes appear to be in corner format [x1, y1, x2, y2], but must be [x, y, width, height]"
        reject_boxes(is_far_outside | area_matches_corners.all(), cause)
    reject_boxes(is_far_outside & (overflow >= size).any(1), "this box lies outside its image")
    if is_far_outside.sum() > 0.2 * len(is_far_outside):
        reject_boxes(
            is_far_outside,
            f"{is_far_outside.sum()} of {len(is_far_outside)} boxes extend far outside their images, "
            "which may have been resized or rotated",
        )

    corners = np.clip([top_left, top_left + size], 0, extents)[:, is_outside]
    objects["box"][is_outside] = np.hstack([corners[0], corners[1] - corners[0]])
    is_kept = (objects["box"][:, 2:] > 0).all(1)
    labels.notes["boxes clipped to their image"] += int(is_outside.sum())
    labels.notes["boxes of zero size dropped"] += int((~is_kept).sum())
    return objects[is_kept]
