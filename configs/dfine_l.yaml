# D-FINE-L.
_BASE_: dfine_m.yaml
MODEL:
  WEIGHTS: hf://timm/hgnetv2_b4.ssld_stage1_in22k_in1k
  TIMM: {NAME: hgnetv2_b4}
  DETR:
    HYBRID: {FUSION_DEPTH: 3}
    DECODER: {NUM_LAYERS: 6}
SOLVER:
  BASE_LR: 0.00025
  BACKBONE_MULTIPLIER: 0.05
  EPOCHS: 80.0
OUTPUT_DIR: output/dfine_l
