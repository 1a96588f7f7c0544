# Fine-tunes on a few hundred images in about a quarter of an hour on two CPU cores. See docs/experiments.md.
_BASE_: ease_dino_tiny.yaml
MODEL:
  DETR:
    LOSS: {NAME: matchability_aware, CLASS: 1.0}
    DENOISING: {IOU_TARGETS: true}
INPUT:
  MIN_SIZE_TRAIN: [224, 256, 288]
  MAX_SIZE_TRAIN: 416
  MIN_SIZE_TEST: 256
  MAX_SIZE_TEST: 416
  AUTO_SIZE: {OBJECT_SIZE: 16, SCALES: [1.0, 1.5]}
SOLVER:
  LR_SCHEDULER_NAME: WarmupCosineLR
  EPOCHS: 60.0
  MIN_ITER: 600
  MAX_MEGAPIXELS: 235.0
  CHECKPOINT_PERIOD: 500
TEST:
  EVAL_COUNT: 3
OUTPUT_DIR: output/finetune_cpu
