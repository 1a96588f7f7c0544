# PETR with EASE, small enough to learn the generated scenes of `detr2proj demo --task box3d` on a CPU.
_BASE_: ease_petr_r50.yaml
MODEL:
  WEIGHTS: hf://timm/resnet18.tv_in1k
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
  BACKBONE: {FREEZE_AT: 2}
  RESNETS: {DEPTH: 18, RES2_OUT_CHANNELS: 64, STRIDE_IN_1X1: false, DEFORM_ON_PER_STAGE: [false, false, false, false]}
  DETR:
    IN_FEATURES: [res3]
    NECK_NORM: true
    HIDDEN_DIM: 96
    FEED_FORWARD_DIM: 256
    NUM_HEADS: 4
    DROPOUT: 0.0
    QUERIES: {NUM: 100}
    DECODER: {NUM_LAYERS: 3, CROSS_ATTENTION: local}  # with dense attention, a run this short learns nothing
    BOX3D:
      DETECTION_RANGE: [-22.0, -22.0, -3.0, 22.0, 22.0, 1.0]
      POSITION_RANGE: [-26.0, -26.0, -16.0, 26.0, 26.0, 8.0]
      NUM_DEPTHS: 8
      OVERLAP_MARGIN: 1.0
INPUT:
  FORMAT: RGB
  RANDOM_FLIP: none
  VIEWS: {SIZE: [56, 128], SCALES: [1.0, 1.0], MAX_ROTATION: 0.0, SCENE_SCALES: [1.0, 1.0], GRID_MASK: 0.0}
DATALOADER:
  NUM_WORKERS: 0
SOLVER:
  IMS_PER_BATCH: 1
  BASE_LR: 0.001
  BACKBONE_MULTIPLIER: 0.3
  WARMUP_ITERS: 100
  WARMUP_FACTOR: 0.1
  EPOCHS: 0.0
  MAX_ITER: 2500
TEST:
  EVAL_COUNT: 3
  DETECTIONS_PER_IMAGE: 100
OUTPUT_DIR: output/ease_petr_tiny
