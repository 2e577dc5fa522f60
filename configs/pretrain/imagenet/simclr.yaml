# 1000 epochs.
_BASE_: ../simclr.yaml
DATASETS:
  TEST: [imagenet/val]
SOLVER: {IMS_PER_BATCH: 4096, BASE_LR: 4.8, MAX_ITER: 312800, WARMUP_ITERS: 3128}
OUTPUT_DIR: output/pretrain_imagenet_simclr
