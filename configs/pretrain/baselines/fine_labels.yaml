# MaskCon's upper bound: cross-entropy on the fine labels.
_BASE_: ../maskcon.yaml
PRETRAIN: {COARSE: False, MASKCON: {MODE: coins, WEIGHT: 1}}
OUTPUT_DIR: output/pretrain_baselines_fine_labels
