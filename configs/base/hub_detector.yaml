# A detector of `transformers` with a new classifier. Nothing else is trained, so it takes no step.
MODEL:
  META_ARCHITECTURE: HubDetector
  HUB: {NAME: facebook/detr-resnet-50}
  BACKBONE: {ARCH: vit_small_patch14_dinov2, INIT: vit_small_patch14_dinov2.lvd142m}
  RETINANET: {SCORE_THRESH_TEST: 0.005, NMS_THRESH_TEST: 0.45}
INPUT: {AUGMENT: S1}
SOLVER: {IMS_PER_BATCH: 8}
OUTPUT_DIR: output/hub_detector
