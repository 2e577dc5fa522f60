_BASE_: supervised_S1_imagenet.yaml
DATASETS:
  UNLABELED: [imagenet/train]
OUTPUT_DIR: output/selftrain_S1_imagenet
