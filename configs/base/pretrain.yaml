# timm's default stem, so that the backbone can initialize a detector. 100 epochs of ImageNet.
MODEL:
  BACKBONE: {NAME: build_timm_backbone, ARCH: resnet50, INIT: random}
DATASETS:
  TRAIN: [imagenet/train]
INPUT: {SIZE: 224}
SOLVER: {IMS_PER_BATCH: 256, BASE_LR: 0.1, MAX_ITER: 500000, WARMUP_ITERS: 5000}
