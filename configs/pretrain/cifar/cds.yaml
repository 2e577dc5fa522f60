# 300 epochs.
_BASE_: ../cds.yaml
MODEL:
  BACKBONE: {ARCH: resnet18}
DATASETS:
  TRAIN: [cifar100/train]
  TEST: [cifar100/test]
INPUT: {SIZE: 32}
PRETRAIN: {CIFAR_STEM: True, VIEWS: [shift_cutout, shift_colour]}
SOLVER:
  {IMS_PER_BATCH: 128, BASE_LR: 0.1, WEIGHT_DECAY: 5.0e-4, MAX_ITER: 117300, WARMUP_ITERS: 0,
   LR_SCHEDULER_NAME: WarmupMultiStepLR, STEPS: [35190, 70380, 109480]}
OUTPUT_DIR: output/pretrain_cifar_cds
