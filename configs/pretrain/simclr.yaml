_BASE_: ../base/pretrain.yaml
PRETRAIN: {METHOD: simclr, VIEWS: [simclr, simclr], TEMPERATURE: 0.1}
SOLVER: {OPTIMIZER: lars, BASE_LR: 1.2, WEIGHT_DECAY: 1.0e-6, CLIP_GRADIENTS: {ENABLED: False}}
OUTPUT_DIR: output/pretrain_simclr
