# Zoph et al. 2020 on COCO. These are also the defaults of every key.
MODEL:
  META_ARCHITECTURE: RetinaNet
  BACKBONE: {ARCH: tf_efficientnet_b7}
DATASETS:
  TRAIN: [coco_2017_train]
  TEST: [coco_2017_val]
INPUT: {SIZE: 640}
SOLVER: {IMS_PER_BATCH: 256, BASE_LR: 0.32, WARMUP_ITERS: 1000, MAX_ITER: 120000}
