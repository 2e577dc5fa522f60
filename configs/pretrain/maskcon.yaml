# Learns from the coarse labels of coarse/fine directories.
_BASE_: ../base/pretrain.yaml
PRETRAIN: {METHOD: maskcon, VIEWS: [moco, weak], COARSE: True, EMBEDDING: 256}
SOLVER: {BASE_LR: 0.04, WEIGHT_DECAY: 5.0e-4}
OUTPUT_DIR: output/pretrain_maskcon
