"""Runs a trained checkpoint on images."""

import difflib
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.layers import batched_nms
from detectron2.modeling import build_model
from detectron2.structures import Instances
from numpy.typing import ArrayLike
from PIL import Image
from torch.utils._pytree import tree_map_only

from ..checkpoint import load_detector, read_detector
from ..checkpoint.settings import load_checkpoint_config, merge_checkpoint_config
from ..config_validation import check_device, validate_config
from ..core.postprocess import Detections
from ..core.regions import use_compiler
from ..core.structures import Batch
from ..data.images import convert_to_pixels, read_image
from ..data.loader import build_mapper
from ..data.multi_view.geometry import build_poses
from ..data.multi_view.mapper import MultiViewMapper
from ..engine.cuda_graphs import GraphCache
from ..engine.tiling import check_tiling, detect_in_tiles
from ..errors import UserError
from ..modeling.acceleration.compilation import build_compiler

ImageInput = str | Path | Image.Image | np.ndarray

_GRAPH_CAPACITY = 32  # the maximum number of input sizes with a captured CUDA graph
_DEFAULT_THRESHOLD = 0.5  # for a checkpoint that stores none
_MIN_THRESHOLD_TO_JOIN = 0.1  # boxes with lower scores would inflate the joined boxes of tiles


class Predictor:
    """`Predictor("model_final.pth")(image)` returns Instances in the original image's pixels.

    weights: any source that MODEL.WEIGHTS accepts.
    config: a YAML file or a CfgNode. Optional for detr2proj checkpoints and transformers models.
    opts: `KEY, VALUE, ...` overrides. Preprocessing and model settings are otherwise the checkpoint's.
    """

    def __init__(
        self, weights: str | Path, config: str | Path | CfgNode | None = None, opts: Sequence[Any] = ()
    ) -> None:
        checkpoint = read_detector(str(weights))
        self.cfg = load_checkpoint_config(checkpoint, config, opts)
        checkpoint = merge_checkpoint_config(self.cfg, checkpoint, opts[::2])
        validate_config(self.cfg)
        check_device(self.cfg)
        self.model = build_model(self.cfg).eval()
        load_detector(self.model, self.cfg, checkpoint)
        self.mapper = build_mapper(self.cfg, is_train=False)
        self.threshold: float = checkpoint.contents.get("threshold") or _DEFAULT_THRESHOLD
        self._compiler = build_compiler(self.cfg)
        self._graphs = GraphCache(
            self._compute_detections, self.model, _GRAPH_CAPACITY if self.cfg.MODEL.CUDA_GRAPHS else 0
        )

    @property
    def class_names(self) -> list[str]:
        """Returns the names that `pred_classes` indexes, or the indices as strings if the checkpoint has no names."""
        detr = self.cfg.MODEL.DETR
        return list(detr.CLASS_NAMES) or [str(index) for index in range(detr.NUM_CLASSES)]

    def __call__(
        self,
        image: ImageInput | Sequence[ImageInput],
        threshold: float | None = None,
        one_label: bool = False,
        nms: float | None = None,
        *,
        tile_size: int | None = None,
        classes: Sequence[str] | None = None,
        cameras: ArrayLike | None = None,
    ) -> Any:
        """Returns CPU Instances sorted by descending score, or a list if `image` is a list. Images are not batched.

        image: a path, a PIL image, or RGB uint8 [height, width, 3].
        threshold: the lowest score to keep; by default `self.threshold`.
        one_label: keep only each box's best class. The papers' protocol allows several classes per box.
        nms: drop boxes that overlap a higher-scoring box of their class by more than this IoU.
        tile_size: the side of the tiles, in pixels of `image`; by default INPUT.TILE_SIZE. 0 disables tiling.
        classes: the class names to keep; by default all.
        cameras: for a 3D model, the lidar-to-image matrix of each view in the list `image`, which is one sample.
        """
        if cameras is None and isinstance(image, list | tuple):
            return [self(item, threshold, one_label, nms, tile_size=tile_size, classes=classes) for item in image]
        return self.predict(image, threshold, one_label, nms, tile_size=tile_size, classes=classes, cameras=cameras)[
            "instances"
        ]

    @torch.no_grad()
    def predict(
        self,
        image: Any,
        threshold: float | None = None,
        one_label: bool = False,
        nms: float | None = None,
        *,
        tile_size: int | None = None,
        classes: Sequence[str] | None = None,
        cameras: ArrayLike | None = None,
    ) -> dict[str, Any]:
        """Returns Detectron2's output for `image` on the CPU: `instances` and, for TASK panoptic, `panoptic_seg`."""
        threshold = max(self.threshold if threshold is None else threshold, self.model.score_threshold)
        tile_size = self.cfg.INPUT.TILE_SIZE if tile_size is None else tile_size
        class_indices = None if classes is None else torch.tensor(self.find_class_indices(classes), dtype=torch.int64)
        detect = partial(self._detect_objects, threshold=threshold, one_label=one_label, class_indices=class_indices)
        if tile_size:
            check_tiling(self.model.task, tile_size)
        if isinstance(self.mapper, MultiViewMapper) or cameras is not None:
            if nms is not None:
                raise UserError("`nms` applies only to 2D boxes.")
            return detect(self._map_views(image, cameras))
        pixels = self.read_pixels(image)
        if tile_size:
            merges_boxes = threshold >= _MIN_THRESHOLD_TO_JOIN
            output = {
                "instances": detect_in_tiles(
                    lambda tile: detect(self._map_image(tile))["instances"], pixels, tile_size, merges_boxes
                )
            }
        else:
            output = detect(self._map_image(pixels))
        instances = output["instances"]
        instances.pred_boxes.clip(instances.image_size)
        if nms is not None:
            indices = batched_nms(instances.pred_boxes.tensor, instances.scores, instances.pred_classes, nms)
            instances = instances if len(indices) == len(instances) else instances[indices.sort().values]
        return output | {"instances": instances}

    def find_class_indices(self, names: Sequence[str]) -> list[int]:
        names, known_names = [names] if isinstance(names, str) else names, self.class_names
        for name in (name for name in names if name not in known_names):
            similar_names = difflib.get_close_matches(name, known_names) or known_names[:10]
            raise UserError(f"The model has no class '{name}'. Its classes include: {', '.join(similar_names)}.")
        return [known_names.index(name) for name in names]

    def _map_image(self, pixels: np.ndarray) -> dict[str, Any]:
        return {"image": self.mapper.transform(pixels)[0], "height": pixels.shape[0], "width": pixels.shape[1]}

    def _map_views(self, images: Any, cameras: ArrayLike | None) -> dict[str, Any]:
        if not isinstance(self.mapper, MultiViewMapper) or cameras is None or not isinstance(images, list | tuple):
            raise UserError("A 3D model, and no other, takes a list of views and their `cameras`. See docs/3d.md.")
        matrices = np.asarray(cameras, float)
        if matrices.shape not in ((len(images), 3, 4), (len(images), 4, 4)) or not np.isfinite(matrices).all():
            raise UserError(
                f"`cameras` must be {len(images)} finite 4x4 or 3x4 matrices, got the shape {matrices.shape}."
            )
        matrices = build_poses(matrices[:, :3, :3], matrices[:, :3, 3])
        if (np.linalg.matrix_rank(matrices) < 4).any():
            raise UserError("`cameras` has a singular matrix.")
        return self.mapper.transform_views([self.read_pixels(image) for image in images], matrices)

    def _detect_objects(
        self, record: dict[str, Any], threshold: float, one_label: bool, class_indices: torch.Tensor | None
    ) -> dict[str, Any]:
        batch = self.model.task.collate_records([record], None)
        with self._graphs.lock:  # no thread may wait for the device while another captures
            detections = self._graphs(batch, one_label)
            # Rescoring only lowers scores, so no mask below the threshold is computed.
            detections = detections.select_top_detections(int((detections.scores >= threshold).sum()))
            (output,) = self.model.task.build_outputs(detections, [record])
            output = tree_map_only((torch.Tensor, Instances), lambda value: value.to("cpu"), output)
        instances = output["instances"]
        is_kept = instances.scores >= threshold
        if class_indices is not None:
            is_kept &= torch.isin(instances.pred_classes, class_indices)
        if class_indices is not None and "panoptic_seg" in output:
            segment_ids, segments = output["panoptic_seg"]
            segments = [segment for segment in segments if segment["category_id"] in class_indices]
            kept_ids = segment_ids.new_tensor([segment["id"] for segment in segments])
            output["panoptic_seg"] = segment_ids * torch.isin(segment_ids, kept_ids), segments
        return output | {"instances": instances if is_kept.all() else instances[is_kept]}

    def _compute_detections(self, batch: Batch, one_label: bool) -> Detections:
        with use_compiler(self._compiler):
            return self.model.select_detections(self.model.compute_output(batch), one_label)

    def read_pixels(self, image: ImageInput) -> np.ndarray:
        if isinstance(image, str | Path):
            return read_image(image, 0, self.mapper.apply_exif, self.mapper.bit_depth)[0]
        if isinstance(image, Image.Image):
            return convert_to_pixels(image, 0, self.mapper.apply_exif, self.mapper.bit_depth)[0]
        pixels = np.asarray(image)
        if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] != 3 or not pixels.size:
            raise UserError(
                f"`image` must be uint8 [height, width, 3] in RGB, not {pixels.dtype} {list(pixels.shape)}."
            )
        return pixels
