# MoCo v2, 200 epochs.
_BASE_: ../baselines/moco.yaml
DATASETS:
  TEST: [imagenet/val]
PRETRAIN: {VIEWS: [moco, moco], COARSE: False, EMBEDDING: 128, TEMPERATURE: 0.2, MOMENTUM: 0.999, QUEUE: 65536}
SOLVER: {BASE_LR: 0.03, WEIGHT_DECAY: 1.0e-4, MAX_ITER: 1001000, WARMUP_ITERS: 0}
OUTPUT_DIR: output/pretrain_imagenet_moco
