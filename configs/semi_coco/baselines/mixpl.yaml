# MixPL (Chen et al. 2023): the student sees mixups and mosaics of the pseudo-labeled images.
_BASE_: ../../base/semi_coco.yaml
SOLVER: {EMA_DECAY: 0.9998}
SELFTRAIN:
  {ONLINE: True, START: teacher, NORMALIZE_LOSS: False, THRESHOLD: 0.7, ALPHA: 2,
   STRONG_VIEW: [color, erase, mixup, mosaic]}
OUTPUT_DIR: output/semi_coco_mixpl
