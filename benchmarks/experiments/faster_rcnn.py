"""Trains the Detectron2 Faster R-CNN with the detr2proj data loader, augmentations, evaluator and ImageNet weights."""

from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.engine import DefaultTrainer
from detectron2.utils.env import seed_all_rng
from detectron2.utils.logger import setup_logger

from detr2proj import DetrCheckpointer, load_config
from detr2proj.data.loader import build_loader, build_test_loader, build_training_batches
from detr2proj.data.workers import BatchLoader
from detr2proj.engine.evaluation.coco import DetrEvaluator
from detr2proj.engine.run_spec import resolve_run
from detr2proj.engine.solver import compute_lr_milestones
from detr2proj.modeling.validation import resolve_dtype


def train_faster_rcnn(cfg: CfgNode) -> None:
    """Always starts at iteration 0, since Detectron2 0.6 does not restore the optimiser state on resume."""
    setup_logger.__wrapped__(cfg.OUTPUT_DIR)
    spec = resolve_run(cfg, training=True)

    class FasterRcnnTrainer(DefaultTrainer):
        @classmethod
        def build_train_loader(cls, cfg: CfgNode) -> BatchLoader:
            """Returns a loader of augmented images as Detectron2 records."""
            batches = build_training_batches(cfg, spec.train_datasets)
            return build_loader(cfg, batches.__getitem__, range(cfg.SOLVER.MAX_ITER))

        @classmethod
        def build_test_loader(cls, cfg: CfgNode, dataset_name: str) -> BatchLoader:
            return build_test_loader(cfg, spec.validation_datasets[dataset_name])

        @classmethod
        def build_evaluator(cls, cfg: CfgNode, dataset_name: str) -> DetrEvaluator:
            return DetrEvaluator(spec.validation_datasets[dataset_name], Path(cfg.OUTPUT_DIR, "inference"))

    cfg = load_config(spec.cfg)
    cfg.MODEL.ROI_HEADS.NUM_CLASSES, cfg.SOLVER.STEPS = cfg.MODEL.DETR.NUM_CLASSES, compute_lr_milestones(cfg)
    seed_all_rng(cfg.SEED)
    trainer = FasterRcnnTrainer(cfg)
    model: Any = getattr(trainer.model, "module", trainer.model)
    precision = resolve_dtype(cfg, training=True)
    if precision != torch.float32:  # Detectron2's mixed-precision trainer requires a GPU
        model.forward = torch.autocast(model.device.type, precision)(model.forward)
    backbone = torch.nn.ModuleDict({"backbone": model.backbone.bottom_up})
    DetrCheckpointer(backbone, cfg).load_initial_weights(spec.weights or "")
    trainer.train()
