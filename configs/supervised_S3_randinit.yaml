_BASE_: base/paper.yaml
MODEL:
  BACKBONE: {INIT: random}
INPUT: {AUGMENT: S3}
SOLVER: {MAX_ITER: 95000}
OUTPUT_DIR: output/supervised_S3_randinit
