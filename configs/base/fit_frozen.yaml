# The recipe of `selftrain-det fit` for a small detector on a frozen ViT, whose features are computed
# once for each view. The MAX_ITER values are for 10 labeled images.
MODEL:
  META_ARCHITECTURE: PointDetector
  BACKBONE: {ARCH: vit_small_patch14_dinov2, INIT: vit_small_patch14_dinov2.lvd142m, FREEZE_AT: 5}
  RETINANET: {SCORE_THRESH_TEST: 0.01}
DATASETS: {HOLD_OUT: 0.2}
INPUT:
  AUGMENT: S1
  SCALE_RANGE: [0.7, 1.4]
  OBJECT_CROPS: 0.7
  MIN_VISIBILITY: 0.4
  VIEWS_PER_IMAGE: 16
SOLVER:
  OPTIMIZER: adamw
  IMS_PER_BATCH: 4
  BASE_LR: 0.002
  WEIGHT_DECAY: 0.05
  MAX_ITER: 600
  WARMUP_ITERS: 20
  CLIP_GRADIENTS: {CLIP_VALUE: 3}
SELFTRAIN:
  START: teacher
  MAX_ITER: 900
  WHOLE_IMAGES: True
  THRESHOLD: 0.05
  FULL_WEIGHT_SCORE: 0.5
  ALPHA: 1
  NORMALIZE_LOSS: False
  CONTROL: True
  GUARD: True
OUTPUT_DIR: output/fit
