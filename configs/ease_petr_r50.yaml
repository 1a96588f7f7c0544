_BASE_: petr_r50.yaml
MODEL:
  DETR:
    DECODER: {PLUGIN: ease}
OUTPUT_DIR: output/ease_petr_r50
