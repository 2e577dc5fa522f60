_BASE_: faster_rcnn_R50.yaml
MODEL: {MASK_ON: True}
OUTPUT_DIR: output/mask_rcnn_R50
