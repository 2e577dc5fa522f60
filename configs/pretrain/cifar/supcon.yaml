# 1000 epochs.
_BASE_: ../baselines/supcon.yaml
MODEL:
  BACKBONE: {ARCH: resnet50}
DATASETS:
  TRAIN: [cifar100/train]
  TEST: [cifar100/test]
INPUT: {SIZE: 32}
PRETRAIN: {CIFAR_STEM: True, VIEWS: [colour, colour]}
SOLVER: {OPTIMIZER: sgd, IMS_PER_BATCH: 1024, BASE_LR: 0.5, WEIGHT_DECAY: 1.0e-4, MAX_ITER: 48800, WARMUP_ITERS: 488}
OUTPUT_DIR: output/pretrain_cifar_supcon
