# RF-DETR-S (Robinson et al., 2025), with its fine-tuning recipe. Its pretraining is not published as code.
_BASE_: base_r50.yaml
MODEL:
  WEIGHTS: hf://Roboflow/rf-detr-small
  BACKBONE: {NAME: build_vit_backbone, FREEZE_AT: 0}
  VIT: {PATCH_SIZE: 16, GRID_SIZE: 32, NUM_WINDOWS: 2, GLOBAL_BLOCKS: [3, 6, 9, 12]}
  DETR:
    IN_FEATURES: [block3, block6, block9, block12]
    NUM_LEVELS: 1
    NECK: projector
    BOX_CODER: relative
    NUM_POINTS: 2
    ENCODER: {NUM_LAYERS: 0}
    QUERIES: {NAME: replicated, NUM: 300, NUM_REPLICAS: 13}
    DECODER: {NUM_LAYERS: 3, CROSS_ATTENTION_HEADS: 16, REFINE: none}
    DENOISING: {NUM: 0}
    LOSS: {NAME: iou_aware}
INPUT:
  SQUARE: true
  MIN_SIZE_TRAIN: [352, 384, 416, 448, 480, 512, 544, 576, 608, 640, 672]
  MIN_SIZE_TEST: 512
SOLVER:
  IMS_PER_BATCH: 16
  MICRO_BATCH: 4
  BASE_LR: 0.0001
  BACKBONE_MULTIPLIER: 0.47
  LAYER_DECAY: 0.8
  DECAY_NORMS: false
  EPOCHS: 100.0
  STEPS: []
  EMA: {ENABLED: true, DECAY: 0.993}
TEST:
  DETECTIONS_PER_IMAGE: 300
OUTPUT_DIR: output/rf_detr_s
