# Fine-tunes a pretrained detector on your own data. Any supported detector in MODEL.WEIGHTS brings its architecture.
_BASE_: rf_detr_m.yaml
MODEL:
  ARCHITECTURE_FROM_WEIGHTS: true
  DETR:
    QUERIES: {GROW: true}
INPUT:
  AUTO_SIZE: {OBJECT_SIZE: 16, SCALES: [1.0, 1.5]}
  STRONG_AUGMENTATIONS: [colour, zoom_out]
  SHRINK_TO: 1024
DATALOADER:
  NUM_WORKERS: 4
SOLVER:
  EPOCHS: 100.0
  MIN_ITER: 1000
  MAX_MEGAPIXELS: 100000.0  # 300,000 images at 576x576
  WARMUP_ITERS: 50
  WARMUP_FACTOR: 0.1
  STEPS: [0.9]  # of the run
TEST:
  EVAL_COUNT: 20
  EARLY_STOP_COUNT: 5
OUTPUT_DIR: output/finetune_gpu
