# What the published ResNet-50 recipes share. Model keys that no config sets are in detr2proj/config.py.
VERSION: 2
MODEL:
  META_ARCHITECTURE: DetrDetector
  WEIGHTS: hf://timm/resnet50.tv_in1k
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
  BACKBONE: {NAME: build_detr_resnet_backbone, FREEZE_AT: 2}
  RESNETS: {DEPTH: 50, NORM: FrozenBN, STRIDE_IN_1X1: false}
DATASETS:
  TRAIN: [coco_2017_train]
  TEST: [coco_2017_val]
INPUT:
  FORMAT: RGB
  MIN_SIZE_TRAIN: [480, 512, 544, 576, 608, 640, 672, 704, 736, 768, 800]
  MAX_SIZE_TRAIN: 1333
  MIN_SIZE_TEST: 800
  MAX_SIZE_TEST: 1333
  CROP: {ENABLED: true, TYPE: absolute_range, SIZE: [384, 600]}
DATALOADER:
  NUM_WORKERS: 2
  FILTER_EMPTY_ANNOTATIONS: false
  ASPECT_RATIO_GROUPING: false
SOLVER:
  MICRO_BATCH: 2  # so the recipes fit any number of GPUs; raise it where memory allows
  CHECKPOINT_PERIOD: 1000
  WEIGHT_DECAY: 0.0001
  BACKBONE_MULTIPLIER: 0.1
  WARMUP_ITERS: 0
  WARMUP_FACTOR: 1.0
  CLIP_GRADIENTS: {ENABLED: true, CLIP_TYPE: full_model, CLIP_VALUE: 0.1}
TEST:
  EVAL_PERIOD: 5000
  DETECTIONS_PER_IMAGE: 100
