"""The META_ARCH, which adapts the transformer to Detectron2's inputs and outputs in pixel coordinates."""

import re
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any, cast

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY, Backbone, build_backbone
from detectron2.utils import comm
from torch import Tensor, distributed, nn

from ..core.losses.criterion import Criterion
from ..core.network import Transformer
from ..core.postprocess import Detections, MaskInputs, select_detections
from ..core.regions import compile_region
from ..core.structures import Batch, Output, Targets
from ..errors import UserError
from .acceleration.recomputation import recompute_activations
from .build import build_criterion, build_transformer
from .classes import list_class_channels, register_class_names
from .registry import TASK
from .tasks.collate import Records, copy_to_device
from .tasks.task import Task
from .validation import list_mask_features, resolve_dtype

_DETECTRON2_THRESHOLD = 0.05  # Detectron2's default, present in every saved config. The papers use no threshold.


@META_ARCH_REGISTRY.register()
class DetrDetector(nn.Module):
    pixel_mean: Tensor
    pixel_std: Tensor
    class_channels: Tensor

    @configurable
    def __init__(
        self,
        *,
        task: Task,
        backbone: Backbone,
        in_features: Sequence[str],
        transformer: Transformer,
        criterion: Criterion,
        class_channels: Sequence[int],
        pixel_mean: Sequence[float],
        pixel_std: Sequence[float],
        max_detections: int,
        mask_features: Sequence[str] = (),
        freeze_detector: bool = False,
        score_threshold: float = 0.0,
        precision: torch.dtype = torch.float32,
        training_precision: torch.dtype = torch.float32,
        recompute: bool = False,
    ) -> None:
        super().__init__()
        self.task, self.backbone, self.in_features = task, backbone, in_features
        self.transformer, self.criterion = transformer, criterion
        self.max_detections, self.precision, self.training_precision = max_detections, precision, training_precision
        self.score_threshold, self.mask_features = score_threshold, mask_features
        self.register_buffer("class_channels", torch.tensor(class_channels), persistent=False)
        self.register_buffer("pixel_mean", torch.tensor(pixel_mean, dtype=torch.float32), persistent=False)
        self.register_buffer("pixel_std", torch.tensor(pixel_std, dtype=torch.float32), persistent=False)
        if freeze_detector:
            for name, parameter in self.named_parameters():
                parameter.requires_grad_(name.startswith("transformer.mask_head."))
        if recompute:
            recompute_activations(self)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        register_class_names(cfg)
        task, backbone, criterion = TASK.build(cfg), build_backbone(cfg), build_criterion(cfg)
        threshold = cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST
        return dict(
            task=task,
            backbone=backbone,
            in_features=cfg.MODEL.DETR.IN_FEATURES,
            mask_features=list_mask_features(cfg),
            freeze_detector=cfg.MODEL.DETR.MASKS.FREEZE_DETECTOR,
            transformer=build_transformer(cfg, backbone.output_shape(), task, criterion),
            criterion=criterion,
            class_channels=list_class_channels(cfg.MODEL.DETR.NUM_CLASSES, cfg.MODEL.DETR),
            pixel_mean=cfg.MODEL.PIXEL_MEAN,
            pixel_std=cfg.MODEL.PIXEL_STD,
            max_detections=cfg.TEST.DETECTIONS_PER_IMAGE,
            score_threshold=0.0 if threshold == _DETECTRON2_THRESHOLD else threshold,
            precision=resolve_dtype(cfg, training=False),
            training_precision=resolve_dtype(cfg, training=True),
            recompute=cfg.MODEL.RECOMPUTE_ACTIVATIONS,
        )

    @property
    def device(self) -> torch.device:
        return self.pixel_mean.device

    def forward(
        self, batch: Batch | Records, num_objects: Tensor | None = None
    ) -> dict[str, Tensor] | list[dict[str, Any]]:
        """Returns the losses in training mode, and otherwise the task's output for each record of `batch`.

        Losses are divided by `num_objects`; by default, by the mean number of objects per process.
        """
        if not self.training:
            return self.predict(cast(Records, batch))
        batch = copy_to_device(
            batch if isinstance(batch, Batch) else self.task.collate_records(batch, None), self.device
        )
        assert batch.targets is not None
        targets = batch.targets._replace(labels=self.class_channels[batch.targets.labels])
        if num_objects is None:
            num_objects = targets.counts.sum()
            if comm.get_world_size() > 1:
                distributed.all_reduce(num_objects)
            num_objects = num_objects.clamp(min=1) / comm.get_world_size()
        return self.criterion(self.compute_output(batch._replace(targets=targets)), targets, num_objects)

    def run_on_images(self, images: Sequence[Tensor], targets: Targets | None = None) -> Output:
        """Pads `images`, each [3, height, width] of any size and on any device, and calls `compute_output`."""
        batch = self.task.collate_records([{"image": image} for image in images], None)
        return self.compute_output(copy_to_device(batch._replace(targets=targets), self.device))

    def compute_output(self, batch: Batch) -> Output:
        """Returns every layer's raw predictions. `batch` must be on the model's device, with channels as labels."""
        pixels = self._normalise_images(batch.images, batch.padding)
        precision = self.training_precision if self.training else self.precision
        with torch.autocast(self.device.type, precision) if precision != torch.float32 else nullcontext():
            maps = self.backbone(pixels)
            mask_maps = [maps[name] for name in self.mask_features]
            return self.transformer([maps[name] for name in self.in_features], batch, mask_maps)

    @compile_region(images=(2, 3), padding=(1, 2))
    def _normalise_images(self, images: Tensor, padding: Tensor | None) -> Tensor:
        """Returns the backbone's input, which is zero at padded pixels."""
        pixels = (images.permute(0, 2, 3, 1) - self.pixel_mean) / self.pixel_std
        return (pixels if padding is None else pixels.masked_fill(padding[..., None], 0)).permute(0, 3, 1, 2)

    def compute_probabilities(self, logits: Tensor) -> Tensor:
        """Returns one probability per class, omitting unused channels."""
        return self.criterion.class_loss.probabilities(logits).index_select(-1, self.class_channels)

    def select_detections(self, output: Output, one_label: bool = False) -> Detections:
        last, one_label = output.layers[-1], one_label or self.criterion.class_loss.has_background
        probabilities = self.compute_probabilities(last.logits)
        detections = select_detections(probabilities, last.boxes, self.max_detections, one_per_query=one_label)
        if last.mask_decoder is None or last.hidden is None:
            return detections
        return detections._replace(mask_inputs=MaskInputs(probabilities, last.hidden, last.boxes, last.mask_decoder))

    def predict(self, records: Records) -> list[dict[str, Any]]:
        batch = copy_to_device(self.task.collate_records(records, None)._replace(targets=None), self.device)
        outputs = self.task.build_outputs(self.select_detections(self.compute_output(batch)), records)
        if self.score_threshold:
            for output in outputs:
                output["instances"] = output["instances"][output["instances"].scores > self.score_threshold]
        return outputs

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """Loads `state_dict`. Evaluation mode is always strict, since DefaultPredictor only warns on mismatches."""
        mismatched_keys = sorted(
            key
            for key in self.state_dict().keys() ^ state_dict.keys()
            if not re.search(r"\.(denoising|replicas)\.|^criterion\.", key)
        )
        if mismatched_keys and not self.training:
            raise UserError(
                f"The checkpoint does not match this model: {len(mismatched_keys)} weights, such as "
                f"{mismatched_keys[0]}, are missing, unexpected or have a different shape. "
                "Use the config.yaml that its run saved."
            )
        return super().load_state_dict(state_dict, strict, assign)
