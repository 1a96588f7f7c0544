# Conditional DETR (Meng et al., ICCV 2021).
_BASE_: detr_r50.yaml
MODEL:
  DETR:
    QUERIES: {NAME: learned_point, NUM: 300, POINT_LAYERS: 2}
    DECODER: {SELF_ATTENTION: conditional, CROSS_ATTENTION: conditional}
    MATCHER: {CLASS: 2.0}
    LOSS: {NAME: focal, CLASS: 2.0}
SOLVER:
  IMS_PER_BATCH: 16
  MAX_ITER: 369650  # 50 epochs of 7,393 steps
  STEPS: [295720]  # 40 epochs
OUTPUT_DIR: output/conditional_detr_r50
