"""The project's config keys. The model's defaults are DINO's."""

import torch
from detectron2.config import CfgNode
from detectron2.utils.file_io import PathManager

from . import modeling  # noqa: F401  (registers the META_ARCH and the backbones)


def add_detr_config(cfg: CfgNode) -> None:
    PathManager.set_logging(False)  # iopath 0.1.9's telemetry has no receiver, and prints a traceback
    cfg.MODEL.DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
    # "auto" is bfloat16 for training on a GPU that supports it, else float32. Boxes and losses are always float32.
    cfg.MODEL.PRECISION = "auto"  # or "float32", "bfloat16", or on a GPU "float16"
    cfg.MODEL.COMPILE = "auto"  # or True, False; "auto" compiles long training runs on CUDA
    cfg.MODEL.CUDA_GRAPHS = True  # applies on CUDA, to Predictor and to training with INPUT.SIZE_MULTIPLE above 0
    cfg.MODEL.RECOMPUTE_ACTIVATIONS = False  # activation checkpointing, which reduces memory but adds computation
    cfg.MODEL.SKIP_WEIGHTS = []  # prefixes of weights that training reinitialises; "*" is any layer index
    # Training replaces the config's architecture and input size by those of the detector in MODEL.WEIGHTS.
    cfg.MODEL.ARCHITECTURE_FROM_WEIGHTS = False
    cfg.MODEL.TIMM = CfgNode({"NAME": "", "DROP_PATH": 0.0})  # for build_timm_backbone
    cfg.MODEL.TIMM.ZERO_PADDED_POOL = False  # HGNetv2's stem pads its max pooling with 0, as in D-FINE, not with -inf
    # For build_vit_backbone; the defaults are DINOv2-small's. GRID_SIZE is the side of the position table.
    cfg.MODEL.VIT = CfgNode({"DIM": 384, "NUM_HEADS": 6, "PATCH_SIZE": 14, "GRID_SIZE": 37})
    # Attention stays within NUM_WINDOWS x NUM_WINDOWS windows, except in the zero-based GLOBAL_BLOCKS.
    cfg.MODEL.VIT.NUM_WINDOWS, cfg.MODEL.VIT.GLOBAL_BLOCKS = 1, []

    detr = cfg.MODEL.DETR = CfgNode()
    detr.TASK = "box"
    detr.NUM_CLASSES = 80  # train_net.py sets NUM_CLASSES and CLASS_NAMES from the data or the checkpoint
    detr.CLASS_NAMES = []
    detr.STUFF_CLASSES = []  # the class names that the panoptic task treats as stuff; also derived from the data set
    detr.COCO_CHANNELS = True  # 80 classes map to 91 channels by COCO id, as in the official heads
    detr.COCO_PANOPTIC_CHANNELS = False  # 133 classes map to 250 channels by COCO id, as in DETR's panoptic head
    # False pads to a multiple of 32 and treats the padded input as the image, as in Mask DINO.
    detr.PADDING_MASK = True
    detr.IN_FEATURES = ["res3", "res4", "res5"]
    detr.NUM_LEVELS = 4  # levels beyond IN_FEATURES come from strided convolutions
    detr.NECK = "projection"  # or "hybrid", "light_hybrid", "projector"
    detr.NECK_NORM = True
    # For the hybrid necks. Each fusion block has FUSION_DEPTH convolutions of FUSION_WIDTH channels per stage.
    detr.HYBRID = CfgNode({"DIM": 256, "NUM_HEADS": 8, "FEED_FORWARD_DIM": 1024})
    detr.HYBRID.FUSION_WIDTH, detr.HYBRID.FUSION_DEPTH = 256, 3
    detr.HYBRID.NORM = "BN"  # or "FrozenBN", which keeps pretrained statistics, or "LN"
    detr.BOX_CODER = "sigmoid"  # or "relative": box deltas are relative to the reference's size, as in RF-DETR
    detr.HIDDEN_DIM = 256
    detr.FEED_FORWARD_DIM = 2048
    detr.NUM_HEADS = 8
    detr.NUM_POINTS = 4  # per head and level, in deformable attention
    detr.DROPOUT = 0.0
    # "xavier", or "cloned", which uses PyTorch's default initialisation and copies the first layer to all layers.
    detr.LAYER_INIT = "xavier"
    detr.IMAGE_POSITION = CfgNode({"OFFSET": 0.0, "TEMPERATURE": 20.0})

    detr.ENCODER = CfgNode()
    detr.ENCODER.NAME = "transformer"
    detr.ENCODER.NUM_LAYERS = 6
    detr.ENCODER.ATTENTION = "deformable"
    detr.ENCODER.FUSE_MEMORY = False

    detr.QUERIES = CfgNode()
    detr.QUERIES.NAME = "proposal"
    detr.QUERIES.NUM = 900  # for "anchor", the number of anchors
    detr.QUERIES.GROW = False  # increase NUM for crowded training images; setting NUM disables this
    # False initialises the query content to zero or, for "proposal", from the proposal's box.
    detr.QUERIES.LEARN_CONTENT = True
    detr.QUERIES.CLASS_AGNOSTIC = False  # "proposal": rank by objectness and supervise every token
    detr.QUERIES.TOKEN_CONTENT = False  # "proposal": initialise each query's content from its encoder token
    detr.QUERIES.BOXES_FROM_MASKS = False  # "unified": each reference is the bounding box of its proposal's mask
    detr.QUERIES.NUM_REPLICAS = 1  # "replicated": independent copies of the queries in training, as in Group DETR
    detr.QUERIES.POINT_LAYERS = 1  # "learned_point": depth of the MLP from embedding to point
    detr.QUERIES.NUM_PATTERNS = 3  # "anchor": the number of queries per anchor
    detr.QUERIES.GRID = False  # "anchor": use fixed grid cell centres instead of learned points

    detr.DECODER = CfgNode()
    detr.DECODER.NUM_LAYERS = 6
    detr.DECODER.SELF_ATTENTION = "dense"
    detr.DECODER.CROSS_ATTENTION = "deformable"
    detr.DECODER.CROSS_ATTENTION_HEADS = 0  # 0 selects NUM_HEADS
    detr.DECODER.POINTS_PER_LEVEL = []  # if not empty, replaces NUM_POINTS in deformable cross-attention
    detr.DECODER.GATED_RESIDUAL = False  # D-FINE's gated residual connection around cross-attention
    detr.DECODER.INFERENCE_LAYERS = 0  # the number of layers that inference runs; 0 runs all
    detr.DECODER.POSITION = "box"
    detr.DECODER.REFINE = "look_forward_twice"  # or "detached", "none"
    detr.DECODER.PLUGIN = "none"

    detr.HEADS = CfgNode()
    detr.HEADS.NAME = "mlp"
    detr.HEADS.SHARED = True  # all decoder layers share one head
    detr.HEADS.NORM = True
    detr.HEADS.CLASS_PRIOR = True  # initial sigmoid scores are 0.01
    detr.HEADS.SIZE_BIAS = 0.0  # the initial size logits of the first box head
    detr.HEADS.LOGIT_EPS = 1e-3  # the clamping epsilon of the inverse sigmoid
    detr.HEADS.BIN_SCALE = 4.0  # "distribution": a larger value concentrates the bins near an offset of 0
    detr.HEADS.BIN_LIMIT = 1.0  # "distribution": the largest offset of an edge, in box sides

    detr.MASK_HEAD = "none"  # or "attention_fpn", "dot_product"
    detr.MASKS = CfgNode()  # read only if MASK_HEAD is not "none"
    detr.MASKS.IN_FEATURES = ["res2"]  # the backbone feature maps that the mask head reads, finest first
    detr.MASKS.FREEZE_DETECTOR = False  # train only the mask head, as in DETR's second stage
    detr.MASKS.BOX_PRIOR = False  # "dot_product": add box-relative terms, and crop each mask to its box
    detr.MASKS.NUM_POINTS = 12544  # the number of sampled points per mask in the loss term "point_mask"
    detr.MASKS.RESIZE = "bilinear"  # or "nearest"; interpolates masks from the input size to the original size
    detr.MASKS.RESCORE = True  # multiply each score by its mask's mean probability
    detr.MASKS.PANOPTIC_MERGE = "score"  # "score" selects Mask DINO's merge algorithm; "logit" selects DETR's
    detr.MASKS.PANOPTIC_THRESHOLD = 0.25  # a query forms a segment only if its class probability exceeds this value

    # For the task "box3d". A range is the minimum x, y and z, then the maximum, in metres in the lidar frame.
    detr.BOX3D = CfgNode({"DETECTION_RANGE": (-51.2, -51.2, -5.0, 51.2, 51.2, 3.0)})
    detr.BOX3D.POSITION_RANGE = (-61.2, -61.2, -10.0, 61.2, 61.2, 10.0)  # of the points on each token's ray
    detr.BOX3D.NUM_DEPTHS = 64  # points per ray, from 1 m to the position range's maximum x
    detr.BOX3D.OVERLAP_MARGIN = 0.0  # metres added to each width and length in EASE's overlap

    detr.EASE = CfgNode()  # read when DECODER.PLUGIN is "ease"
    detr.EASE.SELF_ATTENTION = True
    detr.EASE.CROSS_ATTENTION = True
    detr.EASE.HIDDEN_DIM = 16
    detr.EASE.INIT_BIAS = 4.0  # gates are initialised to sigmoid(INIT_BIAS); sigmoid(4) = 0.98
    # Half of the cross-attention gates are initialised to sigmoid(INIT_BIAS - INIT_SLOPE * IoU), where IoU is the
    # maximum over higher-scoring queries.
    detr.EASE.INIT_SLOPE = 8.0
    # Half of the self-attention gates are initialised to sigmoid(INIT_BIAS + SELF_INIT_OFFSET + SELF_INIT_SLOPE * IoU)
    # towards higher-scoring queries. All others are initialised to sigmoid(INIT_BIAS + SELF_INIT_OFFSET).
    detr.EASE.SELF_INIT_OFFSET, detr.EASE.SELF_INIT_SLOPE = 0.0, 0.0
    detr.EASE.RANDOM_INIT = False  # use PyTorch's initialisation instead, which starts all gates near 0.5
    # Renormalise the self-attention weights after gating, which equals adding log(gate) to the attention logits.
    detr.EASE.RENORMALISE = False

    # NUM is the number of positive-negative query pairs; 0 disables denoising.
    detr.DENOISING = CfgNode({"NUM": 100, "LABEL_NOISE": 0.5, "BOX_NOISE": 1.0})
    detr.DENOISING.CONTRASTIVE = True  # False omits the negative queries, as in Mask DINO
    detr.DENOISING.NEGATIVE_SHIFT = 1.0  # added to the negatives' noise, which is drawn from [0, 1)
    detr.DENOISING.CLASS_WEIGHT = -1.0  # weight of the denoising class loss; below 0, LOSS.CLASS is used
    detr.DENOISING.IOU_TARGETS = False  # pass the positives' IoU to the class loss, as for matched queries
    detr.DENOISING.PADDING_VALUE = 0.5  # every box coordinate of a denoising slot without an object
    detr.ONE_TO_MANY = CfgNode({"NUM": 0, "REPEATS": 6, "WEIGHT": 1.0})
    detr.MATCHER = CfgNode({"NAME": "hungarian", "CLASS": 2.0, "L1": 5.0, "GIOU": 2.0, "POSITION_MODULATED": False})
    detr.MATCHER.MASK, detr.MATCHER.DICE = 5.0, 5.0
    detr.LOSS = CfgNode({"NAME": "focal", "CLASS": 1.0, "L1": 5.0, "GIOU": 2.0})
    detr.LOSS.MASK, detr.LOSS.DICE = 5.0, 5.0
    detr.LOSS.BINS, detr.LOSS.DISTILLATION = 0.15, 1.5
    detr.LOSS.POOL_PAIRS = False  # the box terms use the union of all layers' matches, as in D-FINE
    detr.LOSS.TERMS = ["ce", "bbox", "giou"]  # "ce" applies the class loss LOSS.NAME
    detr.LOSS.FOCAL_ALPHA = 0.25  # applies to both the loss and the matching cost
    detr.LOSS.FOCAL_GAMMA = 2.0
    detr.CUSTOM = CfgNode(new_allowed=True)  # accepts any key, for custom parts

    cfg.DATASETS.HOLD_OUT = 0.0  # validation fraction of a data set in both TRAIN and TEST with no validation split
    cfg.DATASETS.CLASS_MAP = []  # "NAME=NEW_NAME" renames or merges a class of the data; "NAME=" removes its objects
    cfg.INPUT.APPLY_EXIF = True  # False for data sets annotated without EXIF rotation
    cfg.INPUT.BIT_DEPTH = 0  # significant bits of 16-bit images; 0 selects the smallest even depth per image
    # If above 0, images are cut into tiles of this many pixels, each of which is then resized like an image.
    cfg.INPUT.TILE_SIZE = 0
    cfg.INPUT.SQUARE = False  # stretch each image to a square whose side is MIN_SIZE_TRAIN or MIN_SIZE_TEST
    # If OBJECT_SIZE is above 0, training scales all input sizes, by a factor within SCALES, so that 90% of the objects
    # have at least this size in pixels. Setting MIN_SIZE_TRAIN or MIN_SIZE_TEST disables this.
    cfg.INPUT.AUTO_SIZE = CfgNode({"OBJECT_SIZE": 0, "SCALES": (1.0, 1.5)})
    # Registered augmentations that precede the flip, crop and resize: "colour", "horizontal_flip", "vertical_flip",
    # "quarter_turn", "zoom_out", "crop" or "mosaic". The strong ones are off in the final stage of the run.
    cfg.INPUT.AUGMENTATIONS, cfg.INPUT.STRONG_AUGMENTATIONS, cfg.INPUT.FINAL_STAGE_FRACTION = [], [], 0.1
    cfg.INPUT.MAX_ZOOM_OUT = 2.0  # "zoom_out" enlarges the canvas by up to this factor
    cfg.INPUT.CROP.MIN_SIZES = (400, 500, 600)  # the short side is resized to one of these before cropping
    # Replaces CROP and the training sizes: resize by a factor in SCALES, then crop or pad to a square of side SIZE.
    cfg.INPUT.LARGE_SCALE_JITTER = CfgNode({"ENABLED": False, "SIZE": 1024, "SCALES": (0.1, 2.0)})
    # For the task "box3d", these replace the sizes, crop and augmentations above. Each view is scaled to cover SIZE
    # (height, width), in training times a factor in SCALES, and is then cropped at its bottom edge.
    views = cfg.INPUT.VIEWS = CfgNode({"SIZE": (512, 1408), "SCALES": (0.8 / 0.88, 1 / 0.88)})
    views.MAX_ROTATION, views.SCENE_SCALES = 0.3925, (0.95, 1.05)  # of the whole scene; the rotation is about z
    views.GRID_MASK = 0.7  # the probability of GridMask
    # Training images are decoded with this short side, or the input's short side if larger; 0 disables downscaling.
    cfg.INPUT.SHRINK_TO = 0
    # Training batches are sorted by size and padded to a multiple of this value; 0 disables sorting and this padding;
    # -1 selects 64 on CUDA and 0 on other devices.
    cfg.INPUT.SIZE_MULTIPLE = -1
    # Maximum number of equal-sized images per evaluation batch; 0 derives the number from the device and image size.
    cfg.TEST.IMS_PER_BATCH = 0
    # If above 0, shortens EVAL_PERIOD so that a run validates this many times. Setting EVAL_PERIOD disables this.
    cfg.TEST.EVAL_COUNT = 0
    cfg.TEST.EARLY_STOP_COUNT = 0  # if above 0, training stops after this many evaluations without a new best score
    cfg.DATALOADER.CACHE_IMAGES = 0  # number of decoded training images cached per loader process

    cfg.SOLVER.BACKBONE_MULTIPLIER = 0.1
    cfg.SOLVER.LAYER_DECAY = 1.0  # a ViT block's learning rate is multiplied by this once for each later block
    cfg.SOLVER.SAMPLING_MULTIPLIER = 1.0  # learning rate factor for sampling offsets and reference-point layers
    cfg.SOLVER.PLUGIN_MULTIPLIER = 1.0  # learning rate factor for DECODER.PLUGIN, such as EASE's gates
    cfg.SOLVER.DECAY_NORMS = True  # False exempts the parameters of layer, group and batch norms from weight decay
    cfg.SOLVER.DECAY_LABEL_EMBEDDING = True  # False exempts denoising's label embedding too
    # Images per forward pass in each process, with gradient accumulation; 0 processes the whole batch in one pass.
    cfg.SOLVER.MICRO_BATCH = 0
    cfg.SOLVER.EPOCHS = 0.0  # if above 0, derives MAX_ITER from the number of training images
    cfg.SOLVER.MIN_ITER = 0  # lower bound on the MAX_ITER derived from EPOCHS, for very small data sets
    # If above 0, limits the MAX_ITER derived from EPOCHS, so that the run's input images total this many megapixels.
    # Setting EPOCHS disables this.
    cfg.SOLVER.MAX_MEGAPIXELS = 0.0
    cfg.SOLVER.DROP_EPOCHS = ()  # if not empty, derives STEPS from the number of training images
    # The number of periodic checkpoints to keep, in addition to the best and final checkpoints; 0 keeps all.
    cfg.SOLVER.CHECKPOINTS_KEPT = 3
    cfg.SOLVER.EMA = CfgNode({"ENABLED": False, "DECAY": 0.9998})
