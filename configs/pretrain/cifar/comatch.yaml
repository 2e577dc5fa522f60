# 40 labels. The paper's WRN-28-2 is not in timm, so this uses ResNet-18.
_BASE_: ../comatch.yaml
MODEL:
  BACKBONE: {ARCH: resnet18}
DATASETS:
  TRAIN: [cifar10/train]
  TEST: [cifar10/test]
  LABEL_FRACTION: 0.0008
INPUT: {SIZE: 32}
PRETRAIN: {CIFAR_STEM: True, VIEWS: [shift, randaugment, colour]}
SOLVER: {MAX_ITER: 524288, LR_SCHEDULER_NAME: FixMatchCosineLR}
OUTPUT_DIR: output/pretrain_cifar_comatch
