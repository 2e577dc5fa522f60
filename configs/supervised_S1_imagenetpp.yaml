_BASE_: base/paper.yaml
MODEL:
  BACKBONE: {INIT: imagenet++}
INPUT: {AUGMENT: S1}
SOLVER: {MAX_ITER: 45000}
OUTPUT_DIR: output/supervised_S1_imagenetpp
