_BASE_: ../base/pretrain.yaml
PRETRAIN: {METHOD: supervised, VIEWS: [crop]}
OUTPUT_DIR: output/pretrain_supervised
