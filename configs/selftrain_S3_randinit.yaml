_BASE_: supervised_S3_randinit.yaml
DATASETS:
  UNLABELED: [imagenet/train]
OUTPUT_DIR: output/selftrain_S3_randinit
