# Mask DINO for instance segmentation.
_BASE_: mask_dino_r50.yaml
MODEL:
  DETR:
    TASK: instance
    NUM_CLASSES: 80
    QUERIES: {BOXES_FROM_MASKS: true}
DATASETS:
  TRAIN: [coco_2017_train]
  TEST: [coco_2017_val]
OUTPUT_DIR: output/mask_dino_r50_instance
