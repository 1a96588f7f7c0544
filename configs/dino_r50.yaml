# DINO with 4 scales (Zhang et al., ICLR 2023). The model is the one that the defaults describe.
_BASE_: base_r50.yaml
SOLVER:
  IMS_PER_BATCH: 16
  BASE_LR: 0.0001
  MAX_ITER: 88716  # 12 epochs of 7,393 steps
  STEPS: [81323]  # 11 epochs
TEST:
  DETECTIONS_PER_IMAGE: 300
OUTPUT_DIR: output/dino_r50
