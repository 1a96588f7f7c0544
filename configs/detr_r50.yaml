# DETR (Carion et al., ECCV 2020).
_BASE_: base_r50.yaml
MODEL:
  DETR:
    IN_FEATURES: [res5]
    NUM_LEVELS: 1
    NECK_NORM: false
    DROPOUT: 0.1
    IMAGE_POSITION: {OFFSET: 0.0, TEMPERATURE: 10000.0}
    ENCODER: {ATTENTION: dense}
    QUERIES: {NAME: learned, NUM: 100, LEARN_CONTENT: false}
    DECODER: {CROSS_ATTENTION: dense, POSITION: fixed, REFINE: none}
    HEADS: {LOGIT_EPS: 0.00001}
    DENOISING: {NUM: 0}
    MATCHER: {CLASS: 1.0}
    LOSS: {NAME: softmax, CLASS: 1.0}
SOLVER:
  IMS_PER_BATCH: 64
  BASE_LR: 0.0001
  MAX_ITER: 924000  # 500 epochs of 1,848 steps
  STEPS: [739200]  # 400 epochs
OUTPUT_DIR: output/detr_r50
