# Anchor DETR (Wang et al., AAAI 2022).
_BASE_: detr_r50.yaml
MODEL:
  DETR:
    NECK_NORM: true
    FEED_FORWARD_DIM: 1024
    DROPOUT: 0.0
    LAYER_INIT: cloned
    ENCODER: {ATTENTION: rcda}
    QUERIES: {NAME: anchor, NUM: 300, NUM_PATTERNS: 3}
    DECODER: {CROSS_ATTENTION: rcda}
    HEADS: {NORM: false, SIZE_BIAS: -2.0}
    MATCHER: {CLASS: 2.0}
    LOSS: {NAME: focal, CLASS: 2.0}
SOLVER:
  IMS_PER_BATCH: 8
  MAX_ITER: 739300  # 50 epochs of 14,786 steps
  STEPS: [591440]  # 40 epochs
OUTPUT_DIR: output/anchor_detr_r50
