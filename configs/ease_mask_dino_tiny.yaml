# ease_dino_tiny with Mask DINO's mask head, which is tied to each query's box so that a short run learns masks.
_BASE_: ease_dino_tiny.yaml
MODEL:
  DETR:
    TASK: instance
    PADDING_MASK: false
    MASK_HEAD: dot_product
    MASKS: {BOX_PRIOR: true}
    LOSS: {TERMS: [ce, bbox, giou, region_mask], MASK: 2.0, DICE: 2.0}
SOLVER:
  MAX_ITER: 800
OUTPUT_DIR: output/ease_mask_dino_tiny
