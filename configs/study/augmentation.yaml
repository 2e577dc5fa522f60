# Measures how augmentation strength changes the AP gain from pre-training and self-training.
_BASE_: ../selftrain_S4_randinit.yaml
STUDY:
  INITS: [random, imagenet, imagenet++]
  AUGMENTS: [S1, S2, S3, S4]
  LENGTHS: [0.375, 0.5833333, 0.7916667, 1.0]
OUTPUT_DIR: output/study_augmentation
