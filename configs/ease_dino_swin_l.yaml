# Our guess at the paper's Swin-L set-up: ease_dino_r50's four levels and recipe on another backbone.
_BASE_: ease_dino_r50.yaml
MODEL:
  WEIGHTS: hf://timm/swin_large_patch4_window12_384.ms_in22k
  BACKBONE: {NAME: build_timm_backbone}
  TIMM: {NAME: swin_large_patch4_window12_384.ms_in22k, DROP_PATH: 0.2}
OUTPUT_DIR: output/ease_dino_swin_l
