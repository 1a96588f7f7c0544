# RF-DETR-M.
_BASE_: rf_detr_s.yaml
MODEL:
  WEIGHTS: hf://Roboflow/rf-detr-medium
  VIT: {GRID_SIZE: 36}
  DETR:
    DECODER: {NUM_LAYERS: 4}
INPUT:
  MIN_SIZE_TRAIN: [416, 448, 480, 512, 544, 576, 608, 640, 672, 704, 736]
  MIN_SIZE_TEST: 576
OUTPUT_DIR: output/rf_detr_m
