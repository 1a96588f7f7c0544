_BASE_: h_detr_r50.yaml
MODEL:
  DETR:
    DECODER: {PLUGIN: ease}
OUTPUT_DIR: output/ease_h_detr_r50
