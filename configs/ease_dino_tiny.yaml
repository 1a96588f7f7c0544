# dino_tiny's network with what helped it in docs/experiments.md.
_BASE_: dino_tiny.yaml
MODEL:
  DETR:
    DECODER: {PLUGIN: ease}
    QUERIES: {TOKEN_CONTENT: true}
    LOSS: {CLASS: 4.0}
OUTPUT_DIR: output/ease_dino_tiny
