_BASE_: ../maskcon.yaml
PRETRAIN: {MASKCON: {MODE: grafit}}
OUTPUT_DIR: output/pretrain_baselines_grafit
