_BASE_: retinanet_R50.yaml
MODEL:
  META_ARCHITECTURE: GeneralizedRCNN
  ANCHOR_GENERATOR:
    SIZES: [[32], [64], [128], [256], [512]]
OUTPUT_DIR: output/faster_rcnn_R50
