_BASE_: dino_r50.yaml
MODEL:
  DETR:
    DECODER: {PLUGIN: ease}
OUTPUT_DIR: output/ease_dino_r50
