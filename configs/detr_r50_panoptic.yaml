# DETR with its mask head, on things and stuff. This trains both together; docs/segmentation.md has the two-stage recipe.
_BASE_: detr_r50.yaml
MODEL:
  DETR:
    TASK: panoptic
    NUM_CLASSES: 133
    COCO_PANOPTIC_CHANNELS: true
    MASK_HEAD: attention_fpn
    MASKS:
      IN_FEATURES: [res2, res3, res4]
      RESIZE: nearest
      RESCORE: false
      PANOPTIC_MERGE: logit
      PANOPTIC_THRESHOLD: 0.85
    LOSS: {TERMS: [ce, bbox, giou, dense_mask], MASK: 1.0, DICE: 1.0}
DATASETS:
  TRAIN: [coco_2017_train_panoptic]
  TEST: [coco_2017_val_panoptic]
SOLVER:
  MICRO_BATCH: 2
  MAX_ITER: 554400  # 300 epochs of 1,848 steps
  STEPS: [369600]  # 200 epochs
OUTPUT_DIR: output/detr_r50_panoptic
