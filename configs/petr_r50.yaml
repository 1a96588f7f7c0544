# PETR (Liu et al., ECCV 2022) on nuScenes: ResNet-50 with deformable convolutions, and the stride-16 map P4.
_BASE_: base_r50.yaml
MODEL:
  WEIGHTS: detectron2://ImageNetPretrained/MSRA/R-50.pkl
  PIXEL_MEAN: [103.53, 116.28, 123.675]
  PIXEL_STD: [1.0, 1.0, 1.0]
  BACKBONE: {FREEZE_AT: 0}
  RESNETS: {STRIDE_IN_1X1: true, DEFORM_ON_PER_STAGE: [false, false, true, true], DEFORM_MODULATED: true}
  DETR:
    TASK: box3d
    NUM_CLASSES: 10
    IN_FEATURES: [res4, res5]
    NUM_LEVELS: 1
    NECK: camera
    NECK_NORM: false
    DROPOUT: 0.1
    ENCODER: {NUM_LAYERS: 0}
    QUERIES: {NAME: anchor3d, LEARN_CONTENT: false}
    DECODER: {CROSS_ATTENTION: dense, POSITION: fixed, REFINE: none}
    HEADS: {NAME: class_tower}
    DENOISING: {NUM: 0}
    MATCHER: {L1: 0.25}
    LOSS: {TERMS: [ce, box3d], CLASS: 2.0, L1: 0.25}
DATASETS:
  TRAIN: [datasets/nuscenes]
  TEST: [datasets/nuscenes]
INPUT:
  FORMAT: BGR
DATALOADER:
  NUM_WORKERS: 4
SOLVER:
  IMS_PER_BATCH: 8
  MICRO_BATCH: 1
  BASE_LR: 0.0002
  WEIGHT_DECAY: 0.01
  CLIP_GRADIENTS: {CLIP_VALUE: 35.0}
  LR_SCHEDULER_NAME: WarmupCosineLR
  WARMUP_ITERS: 500
  WARMUP_FACTOR: 0.3333
  EPOCHS: 24.0
TEST:
  EVAL_PERIOD: 14000
  DETECTIONS_PER_IMAGE: 300
OUTPUT_DIR: output/petr_r50
