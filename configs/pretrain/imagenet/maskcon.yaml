# ImageNet-32 in coarse/fine directories, 100 epochs.
_BASE_: ../cifar/maskcon.yaml
DATASETS:
  TRAIN: [imagenet32/train]
  TEST: [imagenet32/val]
PRETRAIN: {QUEUE: 16384, MASKCON: {WEIGHT: 0.5}}
SOLVER: {IMS_PER_BATCH: 256, BASE_LR: 0.02, MAX_ITER: 500000, WARMUP_ITERS: 25000}
OUTPUT_DIR: output/pretrain_imagenet_maskcon
