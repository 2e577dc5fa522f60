_BASE_: baselines/mixpl.yaml
DATASETS: {LABEL_FRACTION: 0.1}
OUTPUT_DIR: output/semi_coco_10_percent
