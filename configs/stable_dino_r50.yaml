# Stable-DINO (Liu et al., ICCV 2023), with detrex's schedule.
_BASE_: dino_r50_detrex.yaml
MODEL:
  DETR:
    ENCODER: {FUSE_MEMORY: true}
    MATCHER: {POSITION_MODULATED: true}
    LOSS: {NAME: position_supervised, CLASS: 6.0}
    DENOISING: {CLASS_WEIGHT: 1.0, IOU_TARGETS: true, NEGATIVE_SHIFT: 0.0}
DATALOADER:
  FILTER_EMPTY_ANNOTATIONS: true
SOLVER:
  MAX_ITER: 90000
  STEPS: [82500]
  DECAY_NORMS: false
OUTPUT_DIR: output/stable_dino_r50
