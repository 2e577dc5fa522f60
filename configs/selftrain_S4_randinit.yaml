_BASE_: supervised_S4_randinit.yaml
DATASETS:
  UNLABELED: [imagenet/train]
OUTPUT_DIR: output/selftrain_S4_randinit
