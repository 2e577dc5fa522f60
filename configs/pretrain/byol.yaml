_BASE_: ../base/pretrain.yaml
PRETRAIN: {METHOD: byol, VIEWS: [byol_1, byol_2], HIDDEN: 4096, EMBEDDING: 256, MOMENTUM: 0.99}
SOLVER: {OPTIMIZER: lars, BASE_LR: 0.45, WEIGHT_DECAY: 1.0e-6, CLIP_GRADIENTS: {ENABLED: False}}
OUTPUT_DIR: output/pretrain_byol
