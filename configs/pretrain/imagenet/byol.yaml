# 1000 epochs.
_BASE_: ../byol.yaml
DATASETS:
  TEST: [imagenet/val]
PRETRAIN: {MOMENTUM: 0.996}
SOLVER: {IMS_PER_BATCH: 4096, BASE_LR: 3.2, WEIGHT_DECAY: 1.5e-6, MAX_ITER: 312800, WARMUP_ITERS: 3128}
OUTPUT_DIR: output/pretrain_imagenet_byol
