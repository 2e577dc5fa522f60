# Distillation raises the weight of the contrastive losses too. Run cds.yaml first, for the teacher.
_BASE_: cds.yaml
MODEL:
  BACKBONE: {ARCH: resnet18}
PRETRAIN:
  CDS: {WEIGHT: 0.5}
  DISTILL: {TEACHER: output/pretrain_imagenet_cds}
OUTPUT_DIR: output/pretrain_imagenet_cds_distillation
