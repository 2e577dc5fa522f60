# No pool.
_BASE_: ../../base/semi_coco.yaml
DATASETS: {UNLABELED: []}
OUTPUT_DIR: output/semi_coco_labels_alone
