# 10% of the labels, 400 epochs, with the momentum network and queue.
_BASE_: ../comatch.yaml
DATASETS:
  TEST: [imagenet/val]
PRETRAIN:
  VIEWS: [weak, colour, colour]
  UNLABELED_RATIO: 4
  TEMPERATURE: 0.1
  EMBEDDING: 128
  QUEUE: 30000
  MOMENTUM: 0.996
  COMATCH: {THRESHOLD: 0.5, GRAPH_THRESHOLD: 0.2, UNLABELED_WEIGHT: 10, GRAPH_WEIGHT: 2, ALIGNMENT: 128}
SOLVER: {IMS_PER_BATCH: 160, BASE_LR: 0.1, WEIGHT_DECAY: 1.0e-4, MAX_ITER: 720700, EMA_DECAY: 0}
OUTPUT_DIR: output/pretrain_imagenet_comatch
