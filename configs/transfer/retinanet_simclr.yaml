# Run pretrain/simclr.yaml first.
_BASE_: ../retinanet_R50.yaml
MODEL:
  BACKBONE: {INIT: output/pretrain_simclr/backbone.safetensors}
OUTPUT_DIR: output/transfer_retinanet_simclr
