# The recipe of `selftrain-det fit`, which derives sizes, anchors, flips, batch size and step counts
# from the dataset. The MAX_ITER values here are for 10 labeled images.
MODEL:
  BACKBONE: {ARCH: resnet18, INIT: imagenet}
  FPN: {OUT_CHANNELS: 64}
  RETINANET:
    NUM_CONVS: 2
    IOU_THRESHOLDS: [0.4]
    QUALITY_TARGETS: True
    BOX_VOTING: True
    FOCAL_LOSS_ALPHA: -1
    FOCAL_LOSS_GAMMA: 2
    BBOX_REG_LOSS_TYPE: giou
    BOX_LOSS_WEIGHT: 2
DATASETS: {HOLD_OUT: 0.2}
INPUT: {AUGMENT: S1, OBJECT_CROPS: 0.7, MIN_VISIBILITY: 0.6, MIXUP: 0.25}
SOLVER:
  OPTIMIZER: adamw
  IMS_PER_BATCH: 8
  BASE_LR: 0.001
  WEIGHT_DECAY: 0.05
  # Long enough to converge: a student does not outperform a teacher that has not converged.
  MAX_ITER: 4500
  WARMUP_ITERS: 50
  EMA_DECAY: 0.99
  CLIP_GRADIENTS: {CLIP_VALUE: 3}
SELFTRAIN:
  START: teacher
  MAX_ITER: 1200
  ROUNDS: 2
  # Boxes fused over four TTA views are accurate enough to be box regression targets.
  FLIP: True
  SHIFT: True
  # A box's weight is 1 up to a rank of 0.5 times its class's expected count, and 0 from 1.3 times.
  THRESHOLD: 0.15
  MATCH_COUNTS: 0.5
  SHRINK_COUNTS: True
  IGNORE_BAND: 1.6
  SOFT_BAND: True
  CAP_COUNTS: True
  ONE_CLASS: True
  # Unlabeled images are already diverse, and fused boxes are easier to learn without augmentation.
  AUGMENT: False
  PSEUDO_RATIO: 3
  ALPHA: 3
  NORMALIZE_LOSS: False
  CONTROL: True
  GUARD: True
OUTPUT_DIR: output/fit
