_BASE_: deformable_pp_r50.yaml
MODEL:
  DETR:
    DECODER: {PLUGIN: ease}
OUTPUT_DIR: output/ease_deformable_pp_r50
