# RF-DETR-L.
_BASE_: rf_detr_s.yaml
MODEL:
  WEIGHTS: hf://Roboflow/rf-detr-large
  VIT: {GRID_SIZE: 44}
  DETR:
    DECODER: {NUM_LAYERS: 4}
INPUT:
  MIN_SIZE_TRAIN: [544, 576, 608, 640, 672, 704, 736, 768, 800, 832, 864]
  MIN_SIZE_TEST: 704
OUTPUT_DIR: output/rf_detr_l
