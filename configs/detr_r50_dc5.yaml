_BASE_: detr_r50.yaml
MODEL:
  RESNETS: {RES5_DILATION: 2}
OUTPUT_DIR: output/detr_r50_dc5
