_BASE_: conditional_detr_r50.yaml
MODEL:
  RESNETS: {RES5_DILATION: 2}
SOLVER:
  IMS_PER_BATCH: 8
  MICRO_BATCH: 1
  MAX_ITER: 739300  # 50 epochs of 14,786 steps
  STEPS: [591440]  # 40 epochs
OUTPUT_DIR: output/conditional_detr_r50_dc5
