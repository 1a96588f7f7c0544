_BASE_: anchor_detr_r50.yaml
MODEL:
  RESNETS: {RES5_DILATION: 2}
SOLVER:
  MICRO_BATCH: 1
OUTPUT_DIR: output/anchor_detr_r50_dc5
