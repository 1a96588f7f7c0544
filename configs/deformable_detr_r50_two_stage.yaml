_BASE_: deformable_detr_r50_refine.yaml
MODEL:
  DETR:
    QUERIES: {NAME: proposal, CLASS_AGNOSTIC: true, LEARN_CONTENT: false}
    HEADS: {SIZE_BIAS: 0.0}
OUTPUT_DIR: output/deformable_detr_r50_two_stage
