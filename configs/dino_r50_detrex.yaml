# DINO as detrex builds it.
_BASE_: dino_r50.yaml
MODEL:
  BACKBONE: {FREEZE_AT: 1}
  DETR:
    COCO_CHANNELS: false
    IMAGE_POSITION: {OFFSET: 0.5, TEMPERATURE: 10000.0}
    HEADS: {SHARED: false}
OUTPUT_DIR: output/dino_r50_detrex
