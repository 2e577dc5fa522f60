_BASE_: supervised_S2_imagenetpp.yaml
DATASETS:
  UNLABELED: [imagenet/train]
OUTPUT_DIR: output/selftrain_S2_imagenetpp
