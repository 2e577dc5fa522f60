# Unbiased Teacher (Liu et al. 2021): pseudo boxes train only the classifiers, with a focal loss.
_BASE_: ../../base/semi_coco.yaml
MODEL:
  ROI_BOX_HEAD: {FOCAL_LOSS_GAMMA: 1.5}
SOLVER: {EMA_DECAY: 0.9996}
SELFTRAIN:
  {ONLINE: True, START: teacher, NORMALIZE_LOSS: False, THRESHOLD: 0.7, ALPHA: 4, BOX_LOSS_WEIGHT: 0,
   STRONG_VIEW: [color, erase]}
OUTPUT_DIR: output/semi_coco_unbiased_teacher
