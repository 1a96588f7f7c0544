# Mask DINO (Li et al., CVPR 2023), for panoptic segmentation.
_BASE_: base_r50.yaml
MODEL:
  BACKBONE: {FREEZE_AT: 0}
  DETR:
    TASK: panoptic
    NUM_CLASSES: 133
    COCO_CHANNELS: false
    PADDING_MASK: false
    IMAGE_POSITION: {TEMPERATURE: 10000.0}
    QUERIES: {NAME: unified, NUM: 300}
    DECODER: {NUM_LAYERS: 9}
    HEADS: {NAME: unified, CLASS_PRIOR: false, LOGIT_EPS: 0.00001}
    MASK_HEAD: dot_product
    DENOISING: {CONTRASTIVE: false, LABEL_NOISE: 0.4, BOX_NOISE: 0.4}
    MATCHER: {CLASS: 4.0}
    LOSS: {TERMS: [ce, bbox, giou, point_mask], CLASS: 4.0}
DATASETS:
  TRAIN: [coco_2017_train_panoptic]
  TEST: [coco_2017_val_panoptic]
INPUT:
  LARGE_SCALE_JITTER: {ENABLED: true}
DATALOADER:
  NUM_WORKERS: 4
  FILTER_EMPTY_ANNOTATIONS: true
SOLVER:
  IMS_PER_BATCH: 16
  BASE_LR: 0.0001
  WEIGHT_DECAY: 0.05
  DECAY_NORMS: false
  DECAY_LABEL_EMBEDDING: false
  CLIP_GRADIENTS: {CLIP_VALUE: 0.01}
  MAX_ITER: 368750  # 50 epochs
  STEPS: [327778, 355092]
OUTPUT_DIR: output/mask_dino_r50
