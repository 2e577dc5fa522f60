# RetinaNet on ResNet-50, with Detectron2's 1x schedule.
_BASE_: base/paper.yaml
MODEL:
  BACKBONE: {ARCH: resnet50, INIT: imagenet}
INPUT: {AUGMENT: S1}
SOLVER: {IMS_PER_BATCH: 16, BASE_LR: 0.02, MAX_ITER: 90000, WARMUP_ITERS: 1000}
OUTPUT_DIR: output/retinanet_R50
