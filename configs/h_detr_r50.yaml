# H-DETR (Jia et al., CVPR 2023).
_BASE_: deformable_pp_r50.yaml
MODEL:
  DETR:
    ONE_TO_MANY: {NUM: 1500, REPEATS: 6, WEIGHT: 1.0}
OUTPUT_DIR: output/h_detr_r50
