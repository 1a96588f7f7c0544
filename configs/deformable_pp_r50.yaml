# "Deformable-DETR + tricks", the baseline of H-DETR.
_BASE_: deformable_detr_r50_two_stage.yaml
MODEL:
  DETR:
    FEED_FORWARD_DIM: 2048
    DROPOUT: 0.0
    QUERIES: {LEARN_CONTENT: true}
    DECODER: {REFINE: look_forward_twice}
SOLVER:
  IMS_PER_BATCH: 16
  MAX_ITER: 88716  # 12 epochs of 7,393 steps
  STEPS: [81323]  # 11 epochs
OUTPUT_DIR: output/deformable_pp_r50
