_BASE_: base/paper.yaml
MODEL:
  BACKBONE: {INIT: random}
INPUT: {AUGMENT: S4}
SOLVER: {MAX_ITER: 120000}
OUTPUT_DIR: output/supervised_S4_randinit
