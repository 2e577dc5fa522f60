_BASE_: ../maskcon.yaml
PRETRAIN: {MASKCON: {WEIGHT: 0}}
OUTPUT_DIR: output/pretrain_baselines_moco
