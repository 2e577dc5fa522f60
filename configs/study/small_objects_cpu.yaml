# Two initializations, two augmentation levels, with and without self-training. A run takes minutes.
_BASE_: ../selftrain_small_objects_cpu.yaml
STUDY:
  INITS: [random, imagenet]
  AUGMENTS: [S1, S4]
MODEL:
  RETINANET: {BOX_VOTING: False}
DATASETS: {UNLABELED_LIMIT: 200}
INPUT: {MIXUP: 0}
SOLVER: {MAX_ITER: 900}
SELFTRAIN:
  MAX_ITER: 400
  ROUNDS: 1
  FLIP: False
  SHIFT: False
  THRESHOLD: 0.1
  MATCH_COUNTS: 0.9
  SHRINK_COUNTS: False
  IGNORE_BAND: 1
  SOFT_BAND: False
  ONE_CLASS: False
  AUGMENT: True
  PSEUDO_RATIO: 1
  ALPHA: 1
  BOX_LOSS_WEIGHT: 0.5
OUTPUT_DIR: output/study_small_objects_cpu
