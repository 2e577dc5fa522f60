_BASE_: base/paper.yaml
MODEL:
  BACKBONE: {INIT: random}
INPUT: {AUGMENT: S2}
SOLVER: {MAX_ITER: 70000}
OUTPUT_DIR: output/supervised_S2_randinit
