_BASE_: mask_dino_r50.yaml
MODEL:
  DETR:
    DECODER: {PLUGIN: ease}
OUTPUT_DIR: output/ease_mask_dino_r50
