# The changes that make ease_dino_tiny learn faster, at full size. Its COCO AP is unmeasured.
_BASE_: ease_dino_r50.yaml
MODEL:
  DETR:
    QUERIES: {TOKEN_CONTENT: true}
    LOSS: {CLASS: 4.0}
OUTPUT_DIR: output/ease_dino_plus_r50
