# Run pretrain/simclr.yaml first.
_BASE_: ../selftrain_S4_randinit.yaml
MODEL:
  BACKBONE: {ARCH: resnet50}
STUDY:
  INITS: [random, imagenet, output/pretrain_simclr/backbone.safetensors]
OUTPUT_DIR: output/study_self_supervised
