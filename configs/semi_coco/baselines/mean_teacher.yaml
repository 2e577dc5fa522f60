# Mean Teacher (Tarvainen and Valpola 2017), with hard pseudo boxes as it is used for detection.
_BASE_: ../../base/semi_coco.yaml
SOLVER: {EMA_DECAY: 0.999}
SELFTRAIN: {ONLINE: True, START: teacher, NORMALIZE_LOSS: False, THRESHOLD: 0.7, ALPHA: 2, STRONG_VIEW: [color]}
OUTPUT_DIR: output/semi_coco_mean_teacher
