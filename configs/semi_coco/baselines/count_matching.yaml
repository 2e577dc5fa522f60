# An EMA teacher with the filters of `fit`, which need no calibrated scores, and with mixup.
_BASE_: ../../base/semi_coco.yaml
SOLVER: {EMA_DECAY: 0.999}
SELFTRAIN:
  {ONLINE: True, START: teacher, NORMALIZE_LOSS: False, THRESHOLD: 0.15, ALPHA: 1, STRONG_VIEW: [mixup],
   MATCH_COUNTS: 0.5, SHRINK_COUNTS: True, IGNORE_BAND: 1.6, SOFT_BAND: True, ONE_CLASS: True}
OUTPUT_DIR: output/semi_coco_count_matching
