# RF-DETR-N.
_BASE_: rf_detr_s.yaml
MODEL:
  WEIGHTS: hf://Roboflow/rf-detr-nano
  VIT: {GRID_SIZE: 24}
  DETR:
    DECODER: {NUM_LAYERS: 2}
INPUT:
  MIN_SIZE_TRAIN: [224, 256, 288, 320, 352, 384, 416, 448, 480, 512, 544]
  MIN_SIZE_TEST: 384
OUTPUT_DIR: output/rf_detr_n
