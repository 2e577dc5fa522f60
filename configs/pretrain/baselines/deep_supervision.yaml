_BASE_: ../supervised.yaml
PRETRAIN: {CDS: {DEEP_SUPERVISION: 0.3}}
OUTPUT_DIR: output/pretrain_baselines_deep_supervision
