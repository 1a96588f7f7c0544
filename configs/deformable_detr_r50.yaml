# Deformable DETR (Zhu et al., ICLR 2021).
_BASE_: base_r50.yaml
MODEL:
  DETR:
    FEED_FORWARD_DIM: 1024
    DROPOUT: 0.1
    IMAGE_POSITION: {OFFSET: 0.5, TEMPERATURE: 10000.0}
    QUERIES: {NAME: learned_point, NUM: 300}
    DECODER: {POSITION: fixed, REFINE: none}
    HEADS: {NORM: false, SIZE_BIAS: -2.0, LOGIT_EPS: 0.00001}
    DENOISING: {NUM: 0}
    LOSS: {CLASS: 2.0}
SOLVER:
  IMS_PER_BATCH: 32
  BASE_LR: 0.0002
  SAMPLING_MULTIPLIER: 0.1
  MAX_ITER: 184800  # 50 epochs of 3,696 steps
  STEPS: [147840]  # 40 epochs
OUTPUT_DIR: output/deformable_detr_r50
