_BASE_: ../selftrain_S4_randinit.yaml
DATASETS: {LABEL_FRACTION: 0.2}
JOINT:
  DATA: [imagenet/train]
STUDY:
  INITS: [random, imagenet]
  METHODS: [supervised, selftrain, joint, joint+selftrain]
OUTPUT_DIR: output/study_joint
