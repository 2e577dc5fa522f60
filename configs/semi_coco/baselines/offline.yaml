# Zoph et al. 2020: a fixed teacher labels the pool once, and a new student learns from both.
_BASE_: ../../base/semi_coco.yaml
SELFTRAIN: {START: init, THRESHOLD: 0.5, ALPHA: 1, NORMALIZE_LOSS: True}
OUTPUT_DIR: output/semi_coco_offline
