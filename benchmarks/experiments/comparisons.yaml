# A row is a `config` and its overrides, on top of the comparison's `all`. Each runs over 3 seeds unless it says
# otherwise. Those that choose settings are scored on a held-out fifth of the training images.

on_generated_data:  # its images are 160x160
  INPUT.MIN_SIZE_TRAIN: [128, 160]
  INPUT.MIN_SIZE_TEST: 160
  INPUT.CROP.MIN_SIZES: [160]
  TEST.EVAL_PERIOD: 250

shared:
  - &half {SOLVER.MAX_ITER: 500}
  - &short {config: dino_tiny, SOLVER.MAX_ITER: 400, TEST.EVAL_PERIOD: 0}
  - &ease {MODEL.DETR.DECODER.PLUGIN: ease}
  - &random {MODEL.DETR.EASE.RANDOM_INIT: true}
  - &fast {SOLVER.PLUGIN_MULTIPLIER: 30}
  - &logit {MODEL.DETR.EASE.RENORMALISE: true}
  - &leaders {MODEL.DETR.EASE.SELF_INIT_OFFSET: -8.0, MODEL.DETR.EASE.SELF_INIT_SLOPE: 8.0}
  - &mini  # a DINO that is cheap enough to train until it needs no NMS
    config: dino_tiny
    MODEL.DETR.IN_FEATURES: [res3]
    MODEL.DETR.NUM_LEVELS: 2
    MODEL.DETR.HIDDEN_DIM: 64
    MODEL.DETR.FEED_FORWARD_DIM: 256
    MODEL.DETR.ENCODER.NUM_LAYERS: 1
    MODEL.DETR.QUERIES.NUM: 50
    MODEL.DETR.DENOISING.NUM: 20
    INPUT.MIN_SIZE_TRAIN: [128]
    INPUT.MIN_SIZE_TEST: 128
    SOLVER.BASE_LR: 0.001
    TEST.EVAL_PERIOD: 0
  - &vit  # DINOv2-small under the same decoder
    MODEL.WEIGHTS: hf://facebook/dinov2-small
    MODEL.BACKBONE.NAME: build_vit_backbone
    MODEL.DETR.NECK: pyramid
    MODEL.DETR.NUM_LEVELS: 3
    INPUT.MIN_SIZE_TRAIN: [224, 252]
    INPUT.MIN_SIZE_TEST: 252
  - &smallest  # dense attention needs many steps, so its models are made as cheap as they can be
    MODEL.WEIGHTS: hf://timm/resnet18.tv_in1k
    MODEL.RESNETS.DEPTH: 18
    MODEL.RESNETS.RES2_OUT_CHANNELS: 64
    MODEL.DETR.IN_FEATURES: [res3]
    MODEL.DETR.HIDDEN_DIM: 64
    MODEL.DETR.FEED_FORWARD_DIM: 256
    MODEL.DETR.NUM_HEADS: 4
    MODEL.DETR.ENCODER.NUM_LAYERS: 1
    MODEL.DETR.DECODER.NUM_LAYERS: 2
    MODEL.DETR.DROPOUT: 0
    MODEL.DETR.QUERIES.NUM: 48
    INPUT.MIN_SIZE_TRAIN: [112]
    INPUT.MIN_SIZE_TEST: 112
    INPUT.CROP.ENABLED: false
    DATALOADER.NUM_WORKERS: 0
    DATALOADER.CACHE_IMAGES: 1000
    SOLVER.IMS_PER_BATCH: 2
    SOLVER.BASE_LR: 0.001
    SOLVER.WARMUP_ITERS: 50
    SOLVER.WARMUP_FACTOR: 0.1
    SOLVER.MAX_ITER: 1500
    SOLVER.STEPS: [0.8]
    TEST.EVAL_PERIOD: 750
  - &faster_rcnn  # with dino_tiny's backbone, feature levels, width, images and batch; SGD, as Detectron2 trains it
    config: dino_tiny
    MODEL.META_ARCHITECTURE: GeneralizedRCNN
    MODEL.BACKBONE.NAME: build_resnet_fpn_backbone
    MODEL.RESNETS.OUT_FEATURES: [res3, res4, res5]
    MODEL.FPN.IN_FEATURES: [res3, res4, res5]
    MODEL.FPN.OUT_CHANNELS: 128
    MODEL.ANCHOR_GENERATOR.SIZES: [[16, 32], [48, 64], [96, 128], [192, 256]]
    MODEL.RPN.IN_FEATURES: [p3, p4, p5, p6]
    MODEL.RPN.PRE_NMS_TOPK_TRAIN: 500
    MODEL.RPN.PRE_NMS_TOPK_TEST: 500
    MODEL.RPN.POST_NMS_TOPK_TRAIN: 300
    MODEL.RPN.POST_NMS_TOPK_TEST: 300
    MODEL.ROI_HEADS.NAME: StandardROIHeads
    MODEL.ROI_HEADS.IN_FEATURES: [p3, p4, p5]
    MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE: 128
    MODEL.ROI_BOX_HEAD.NAME: FastRCNNConvFCHead
    MODEL.ROI_BOX_HEAD.NUM_FC: 2
    MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION: 7
    MODEL.ROI_BOX_HEAD.POOLER_SAMPLING_RATIO: 2
    SOLVER.CLIP_GRADIENTS.ENABLED: false
    SOLVER.WARMUP_FACTOR: 0.01
    SOLVER.BASE_LR: 0.005

comparisons:
  choose_gates:
    chooses_settings: true
    seeds: 1
    all: {<<: *mini, SOLVER.MAX_ITER: 800}
    rows:
      No gates: {}
      Default: *ease
      Default, rate x30: {<<: [*ease, *fast]}
      Cross-attention only: {<<: *ease, MODEL.DETR.EASE.SELF_ATTENTION: false}
      Random: {<<: [*ease, *random]}
      Random, rate x30: {<<: [*ease, *random, *fast]}
      Random, logit bias: {<<: [*ease, *random, *logit]}
      Random, logit bias, rate x30: {<<: [*ease, *random, *logit, *fast]}
      Towards leaders, logit bias: {<<: [*ease, *leaders, *logit]}
      The same, self-attention only: {<<: [*ease, *leaders, *logit], MODEL.DETR.EASE.CROSS_ATTENTION: false}

  choose_backbone:
    chooses_settings: true
    seeds: 1
    all: {config: finetune_cpu, SOLVER.MAX_ITER: 250, TEST.EVAL_PERIOD: 0}
    rows:
      ResNet-18: {INPUT.MIN_SIZE_TRAIN: [224, 256]}
      DINOv2, frozen:
        <<: *vit
        MODEL.BACKBONE.FREEZE_AT: 13
        MODEL.DETR.IN_FEATURES: [block3, block6, block9, block12]
        MODEL.DETR.ENCODER.NUM_LAYERS: 1
      DINOv2, 6 blocks:
        <<: *vit
        MODEL.BACKBONE.FREEZE_AT: 1
        MODEL.DETR.IN_FEATURES: [block2, block4, block6]
        MODEL.DETR.ENCODER.NUM_LAYERS: 0
        SOLVER.LAYER_DECAY: 0.8

  choose_rate:
    chooses_settings: true
    seeds: 1
    all: *short
    rows:
      "2.5e-4": {SOLVER.BASE_LR: 0.00025}
      5e-4: {}
      1e-3: {SOLVER.BASE_LR: 0.001}

  choose_recipe:
    chooses_settings: true
    seeds: 1
    all: {<<: *short, config: ease_dino_tiny}
    rows:
      ease_dino_tiny: {}
      Learned content: {MODEL.DETR.QUERIES.TOKEN_CONTENT: false}
      Class weight 1: {MODEL.DETR.LOSS.CLASS: 1}
      IoU-aware targets:
        {MODEL.DETR.LOSS.NAME: position_supervised, MODEL.DETR.LOSS.CLASS: 6, MODEL.DETR.MATCHER.POSITION_MODULATED: true}
      One-to-many: {MODEL.DETR.ONE_TO_MANY.NUM: 150, MODEL.DETR.ONE_TO_MANY.REPEATS: 4}
      EMA: {SOLVER.EMA.ENABLED: true, SOLVER.EMA.DECAY: 0.98}
      Tuned: {SOLVER.SAMPLING_MULTIPLIER: 0.1, MODEL.BACKBONE.FREEZE_AT: 0, MODEL.DETR.DENOISING.NUM: 75}

  ease:
    all: *mini
    rows:
      DINO: {SOLVER.MAX_ITER: 4000}
      EASE: {<<: *ease, SOLVER.MAX_ITER: 4000}
      EASE, half: {<<: *ease, SOLVER.MAX_ITER: 2000}
      EASE, random logit bias, half: {<<: [*ease, *random, *logit], SOLVER.MAX_ITER: 2000}

  recipe:
    rows:
      dino_tiny, half: {<<: *half, config: dino_tiny}
      dino_tiny: {config: dino_tiny}
      ease_dino_tiny, half: {<<: *half, config: ease_dino_tiny}

  family:
    all: *smallest
    rows:
      DETR: {config: detr_r50}
      Conditional: {config: conditional_detr_r50}
      Anchor: {config: anchor_detr_r50}
      Anchor, one pattern: {config: anchor_detr_r50, MODEL.DETR.QUERIES.NUM_PATTERNS: 1}
      Anchor, dense attention:
        {config: anchor_detr_r50, MODEL.DETR.ENCODER.ATTENTION: dense, MODEL.DETR.DECODER.CROSS_ATTENTION: dense}

  faster_rcnn:  # its steps fill about the same minutes on our machine; check that column on yours
    rows:
      Faster R-CNN: {<<: [*half, *faster_rcnn], SOLVER.MAX_ITER: 500}
      ease_dino_tiny, half: {<<: *half, config: ease_dino_tiny}

  faster_rcnn_at_full_length:
    seeds: 1
    rows:
      Faster R-CNN: {<<: *faster_rcnn, SOLVER.MAX_ITER: 1000}
      ease_dino_tiny: {config: ease_dino_tiny}

  coco:
    rows:
      dino_r50: {config: dino_r50}
      ease_dino_r50: {config: ease_dino_r50}
      ease_dino_plus_r50: {config: ease_dino_plus_r50}
