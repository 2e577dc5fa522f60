# DATASETS.LABEL_FRACTION < 1 makes it semi-supervised; PRETRAIN.DISTILL.TEACHER adds distillation.
_BASE_: ../base/pretrain.yaml
PRETRAIN: {METHOD: cds, VIEWS: [crop, colour], SUPCON: True, TEMPERATURE: 0.07}
OUTPUT_DIR: output/pretrain_cds
