_BASE_: ../comatch.yaml
PRETRAIN: {COMATCH: {ALPHA: 1, GRAPH_WEIGHT: 0, HARD_LABELS: True}}
OUTPUT_DIR: output/pretrain_baselines_fixmatch
