# 200 epochs, from random weights.
_BASE_: ../maskcon.yaml
MODEL:
  BACKBONE: {ARCH: resnet18}
DATASETS:
  TRAIN: [cifar100/train]
  TEST: [cifar100/test]
INPUT: {SIZE: 32}
PRETRAIN: {CIFAR_STEM: True, VIEWS: [autoaugment, weak], MASKCON: {WEIGHT: 1}}
SOLVER: {IMS_PER_BATCH: 128, BASE_LR: 0.02, MAX_ITER: 78200, WARMUP_ITERS: 1955}
OUTPUT_DIR: output/pretrain_cifar_maskcon
