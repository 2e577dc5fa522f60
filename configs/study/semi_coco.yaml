# The usual table: each method at 1%, 5% and 10% of the labels, as mean and deviation over five folds.
_BASE_: ../base/semi_coco.yaml
STUDY:
  LABEL_FRACTIONS: [0.01, 0.05, 0.1]
  SEEDS: [1, 2, 3, 4, 5]
  RECIPES:
    - semi_coco/baselines/offline
    - semi_coco/baselines/mean_teacher
    - semi_coco/baselines/unbiased_teacher
    - semi_coco/baselines/mixpl
    - semi_coco/baselines/mixture_thresholds
    - semi_coco/baselines/count_matching
OUTPUT_DIR: output/study_semi_coco
