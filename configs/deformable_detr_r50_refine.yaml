_BASE_: deformable_detr_r50.yaml
MODEL:
  DETR:
    DECODER: {REFINE: detached}
    HEADS: {SHARED: false}
OUTPUT_DIR: output/deformable_detr_r50_refine
