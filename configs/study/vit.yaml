# The comparison of initializations, on a vision transformer.
_BASE_: ../selftrain_S4_randinit.yaml
MODEL:
  BACKBONE: {ARCH: vit_small_patch14_dinov2}
SOLVER: {OPTIMIZER: adamw, BASE_LR: 0.0002, WEIGHT_DECAY: 0.05}
STUDY:
  INITS: [random, vit_small_patch14_dinov2.lvd142m]
OUTPUT_DIR: output/study_vit
