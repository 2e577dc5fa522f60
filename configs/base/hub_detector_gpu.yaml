# The same, and then the whole detector is fine-tuned.
_BASE_: hub_detector.yaml
MODEL:
  HUB: {FINE_TUNE: True}
INPUT: {MIN_VISIBILITY: 0.4}
SOLVER:
  OPTIMIZER: adamw
  BASE_LR: 0.0005
  PRETRAINED_LR_FACTOR: 0.02
  MAX_ITER: 300
  WARMUP_ITERS: 20
  CLIP_GRADIENTS: {CLIP_VALUE: 1}
