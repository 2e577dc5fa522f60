# For many classes, start from imagenet/comatch.yaml, which has the momentum network.
_BASE_: ../base/pretrain.yaml
DATASETS: {LABEL_FRACTION: 0.1}
PRETRAIN:
  METHOD: comatch
  VIEWS: [weak, randaugment, colour]
  UNLABELED_RATIO: 7
  TEMPERATURE: 0.2
  EMBEDDING: 64
  QUEUE: 2560
  MOMENTUM: 0
SOLVER: {IMS_PER_BATCH: 64, BASE_LR: 0.03, MAX_ITER: 250000, WARMUP_ITERS: 0, NESTEROV: True, WEIGHT_DECAY: 5.0e-4, EMA_DECAY: 0.999}
OUTPUT_DIR: output/pretrain_comatch
