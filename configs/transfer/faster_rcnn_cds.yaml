# Run pretrain/cds.yaml first.
_BASE_: ../faster_rcnn_R50.yaml
MODEL:
  BACKBONE: {INIT: output/pretrain_cds/backbone.safetensors}
OUTPUT_DIR: output/transfer_faster_rcnn_cds
