# Run pretrain/cds.yaml first.
_BASE_: ../retinanet_R50.yaml
MODEL:
  BACKBONE: {INIT: output/pretrain_cds/backbone.safetensors}
OUTPUT_DIR: output/transfer_retinanet_cds
