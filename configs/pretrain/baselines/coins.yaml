_BASE_: ../maskcon.yaml
PRETRAIN: {MASKCON: {MODE: coins}}
OUTPUT_DIR: output/pretrain_baselines_coins
