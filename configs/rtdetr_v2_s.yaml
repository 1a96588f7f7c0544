# RT-DETRv2-S (Lv et al., 2024). docs/realtime.md lists where its training differs from the official recipe.
_BASE_: base_r50.yaml
MODEL:
  WEIGHTS: hf://timm/resnet18d.ra2_in1k
  PIXEL_MEAN: [0.0, 0.0, 0.0]
  PIXEL_STD: [255.0, 255.0, 255.0]
  BACKBONE: {NAME: build_resnet_vd_backbone, FREEZE_AT: 0}
  RESNETS: {DEPTH: 18, NORM: BN}
  DETR:
    COCO_CHANNELS: false
    NUM_LEVELS: 3
    NECK: hybrid
    HYBRID: {FUSION_WIDTH: 128}
    FEED_FORWARD_DIM: 1024
    ENCODER: {NUM_LAYERS: 0}
    QUERIES: {NUM: 300, TOKEN_CONTENT: true}
    DECODER: {NUM_LAYERS: 3, POSITION: coordinates}
    HEADS: {SHARED: false, NORM: false, LOGIT_EPS: 0.00001}
    DENOISING: {IOU_TARGETS: true, PADDING_VALUE: 0.00001}
    LOSS: {NAME: varifocal}
INPUT:
  SQUARE: true
  MIN_SIZE_TRAIN: [640]
  MIN_SIZE_TEST: 640
  CROP: {ENABLED: false}
  STRONG_AUGMENTATIONS: [colour, zoom_out, crop]
  MAX_ZOOM_OUT: 4.0
  FINAL_STAGE_FRACTION: 0.025
SOLVER:
  IMS_PER_BATCH: 16
  MICRO_BATCH: 0  # batch norm needs the whole batch of each process
  BASE_LR: 0.0001
  BACKBONE_MULTIPLIER: 1.0
  DECAY_NORMS: false
  WARMUP_ITERS: 2000
  WARMUP_FACTOR: 0.001
  EPOCHS: 120.0
  STEPS: []
  EMA: {ENABLED: true, DECAY: 0.9999}
TEST:
  DETECTIONS_PER_IMAGE: 300
OUTPUT_DIR: output/rtdetr_v2_s
