_BASE_: baselines/mixpl.yaml
DATASETS: {LABEL_FRACTION: 0.05}
OUTPUT_DIR: output/semi_coco_5_percent
