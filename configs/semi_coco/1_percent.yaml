_BASE_: baselines/mixpl.yaml
DATASETS: {LABEL_FRACTION: 0.01}
OUTPUT_DIR: output/semi_coco_1_percent
