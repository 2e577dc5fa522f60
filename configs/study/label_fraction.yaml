_BASE_: ../selftrain_S4_randinit.yaml
STUDY:
  INITS: [random, imagenet, imagenet++]
  LABEL_FRACTIONS: [0.2, 0.5, 1.0]
OUTPUT_DIR: output/study_label_fraction
