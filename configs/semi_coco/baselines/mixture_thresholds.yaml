# Consistent-Teacher's thresholds (Wang et al. 2023), without its assignment or alignment module.
_BASE_: ../../base/semi_coco.yaml
SOLVER: {EMA_DECAY: 0.9995}
SELFTRAIN:
  {ONLINE: True, START: teacher, NORMALIZE_LOSS: False, MIXTURE_THRESHOLDS: True, THRESHOLD: 0.05, ALPHA: 2,
   STRONG_VIEW: [color, erase]}
OUTPUT_DIR: output/semi_coco_mixture_thresholds
