_BASE_: ../maskcon.yaml
PRETRAIN: {MASKCON: {MODE: grafit, WEIGHT: 1}}
OUTPUT_DIR: output/pretrain_baselines_coarse_supcon
