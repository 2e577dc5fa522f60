# Semi-supervised COCO: a fraction of train2017 keeps its labels, and the rest is the pool. SEED is
# the fold, from 1 to 5. The labels-only model of SOLVER.MAX_ITER steps is also the burn-in.
_BASE_: ../faster_rcnn_R50.yaml
SEED: 1
DATASETS:
  UNLABELED: [coco/train2017]
  LABEL_FRACTION: 0.1
  SPLIT_FILES:
    - coco/annotations/semi_supervised/instances_train2017.{fold}@{percent}.json
    - coco/semi_anns/instances_train2017.{fold}@{percent}.json
    - coco/semi_anns/instances_train2017.{fold}@{percent}.0.json
    - coco/COCO_supervision.txt
INPUT: {SIZE: 1333, WORK_SIZE: 1067, SCALE_RANGE: [0.5, 1.25], MIN_SIZE_TEST: 800, MAX_SIZE_TEST: 1333}
SOLVER: {IMS_PER_BATCH: 8, BASE_LR: 0.01, MAX_ITER: 30000, WARMUP_ITERS: 1000}
SELFTRAIN: {MAX_ITER: 180000}
OUTPUT_DIR: output/semi_coco
