_BASE_: ../simclr.yaml
PRETRAIN: {SUPCON: True}
OUTPUT_DIR: output/pretrain_baselines_supcon
