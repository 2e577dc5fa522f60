# Objects of about 35 px in images of 640 px, on a CPU. Set the three DATASETS keys to your data.
# The model trains on small crops around the objects, and detects on full images.
_BASE_: base/fit.yaml
MODEL:
  FPN: {IN_FEATURES: [stage3, stage4]}
  RETINANET: {IN_FEATURES: [p3, p4]}
  ANCHOR_GENERATOR: {SIZES: [[18, 23, 29], [37, 47, 60]], ASPECT_RATIOS: [[1.0]]}
DATASETS:
  TRAIN: [deeppcb/labeled.json]
  TEST: [deeppcb/val.json]
  UNLABELED: [deeppcb/unlabeled]
INPUT: {SIZE: 96, WORK_SIZE: 480}
SELFTRAIN: {CONTROL: False}
OUTPUT_DIR: output/selftrain_small_objects_cpu
