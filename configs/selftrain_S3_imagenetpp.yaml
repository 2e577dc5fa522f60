_BASE_: supervised_S3_imagenetpp.yaml
DATASETS:
  UNLABELED: [imagenet/train]
OUTPUT_DIR: output/selftrain_S3_imagenetpp
