# D-FINE-S (Peng et al., ICLR 2025): RT-DETRv2 with a lighter network and edge distributions.
_BASE_: rtdetr_v2_s.yaml
MODEL:
  WEIGHTS: hf://timm/hgnetv2_b0.ssld_stage1_in22k_in1k
  BACKBONE: {NAME: build_timm_backbone}
  TIMM: {NAME: hgnetv2_b0, ZERO_PADDED_POOL: true}
  DETR:
    NECK: light_hybrid
    HYBRID: {FUSION_WIDTH: 64, FUSION_DEPTH: 1}
    DECODER:
      CROSS_ATTENTION: unprojected_deformable
      POINTS_PER_LEVEL: [3, 6, 3]
      GATED_RESIDUAL: true
      POSITION: clamped_coordinates
    HEADS: {NAME: distribution}
    LOSS: {TERMS: [ce, bbox, giou, bins, distillation], POOL_PAIRS: true}
INPUT:
  MIN_SIZE_TRAIN: [480, 512, 544, 576, 608, 640, 640, 640, 672, 704, 736, 768, 800]
  FINAL_STAGE_FRACTION: 0.09
SOLVER:
  IMS_PER_BATCH: 32
  BASE_LR: 0.0002
  BACKBONE_MULTIPLIER: 0.5
  WARMUP_ITERS: 500
  EPOCHS: 132.0
OUTPUT_DIR: output/dfine_s
