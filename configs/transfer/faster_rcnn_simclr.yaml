# Run pretrain/simclr.yaml first.
_BASE_: ../faster_rcnn_R50.yaml
MODEL:
  BACKBONE: {INIT: output/pretrain_simclr/backbone.safetensors}
OUTPUT_DIR: output/transfer_faster_rcnn_simclr
