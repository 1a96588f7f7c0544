# D-FINE-M.
_BASE_: dfine_s.yaml
MODEL:
  WEIGHTS: hf://timm/hgnetv2_b2.ssld_stage1_in22k_in1k
  TIMM: {NAME: hgnetv2_b2}
  DETR:
    HYBRID: {FUSION_WIDTH: 128, FUSION_DEPTH: 2}
    DECODER: {NUM_LAYERS: 4}
SOLVER:
  BACKBONE_MULTIPLIER: 0.1
OUTPUT_DIR: output/dfine_m
