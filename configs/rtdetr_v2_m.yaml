# RT-DETRv2-M: ResNet-50-vd, and six decoder layers of which inference runs three.
_BASE_: rtdetr_v2_s.yaml
MODEL:
  WEIGHTS: hf://timm/resnet50d.ra2_in1k
  BACKBONE: {FREEZE_AT: 1}
  RESNETS: {DEPTH: 50, NORM: FrozenBN}
  DETR:
    DECODER: {NUM_LAYERS: 6, INFERENCE_LAYERS: 3}
INPUT:
  MIN_SIZE_TRAIN: [480, 512, 544, 576, 608, 640, 640, 640, 672, 704, 736, 768, 800]
SOLVER:
  BACKBONE_MULTIPLIER: 0.1
  EPOCHS: 84.0
OUTPUT_DIR: output/rtdetr_v2_m
