# 1000 epochs.
_BASE_: ../simclr.yaml
MODEL:
  BACKBONE: {ARCH: resnet18}
DATASETS:
  TRAIN: [cifar10/train]
  TEST: [cifar10/test]
INPUT: {SIZE: 32}
PRETRAIN: {CIFAR_STEM: True, VIEWS: [simclr_cifar, simclr_cifar], TEMPERATURE: 0.5}
SOLVER: {IMS_PER_BATCH: 512, BASE_LR: 2.0, MAX_ITER: 97700, WARMUP_ITERS: 977}
OUTPUT_DIR: output/pretrain_cifar_simclr
