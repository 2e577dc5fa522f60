"""The settings of the runs in checkpoint/release_0_4_0, shared by its generator and its tests."""

from timm.models import build_model_with_cfg, register_model
from timm.models.resnet import BasicBlock, ResNet

ROOT_PLACEHOLDER = "ROOT_PLACEHOLDER"
default_cfgs = {"micro_resnet": {"num_classes": 1000}}  # register_model reads this name.


@register_model
def micro_resnet(pretrained=False, **options):
    """A ResNet of a few thousand weights, which keeps the archive small."""
    widths = {"channels": (8, 8, 8, 8), "stem_width": 4, "stem_type": "deep"}
    options |= {"block": BasicBlock, "layers": [1] * 4, "block_reduce_first": 2}
    return build_model_with_cfg(ResNet, "micro_resnet", pretrained, **widths | options)


_MODEL_OVERRIDES = {
    "MODEL.BACKBONE.ARCH": "micro_resnet",
    "MODEL.DEVICE": "cpu",
    "MODEL.FPN.OUT_CHANNELS": 8,
    "MODEL.RETINANET.NUM_CONVS": 1,
    "SOLVER.AMP.ENABLED": False,
}
TEACHER_OVERRIDES = _MODEL_OVERRIDES | {
    "DATASETS": {"TRAIN": "labeled.json", "TEST": "val.json"},
    "INPUT.WORK_SIZE": 64,
    "SOLVER": {"MAX_ITER": 200, "BASE_LR": 0.01},
    "OUTPUT_DIR": "teacher",
}
ONLINE_OVERRIDES = TEACHER_OVERRIDES | {
    "DATASETS.UNLABELED": "pool",
    "SELFTRAIN": {"TEACHER": "teacher", "MAX_ITER": 4, "ROUNDS": 1, "CONTROL": False},
    "SELFTRAIN.ONLINE": True,
    "OUTPUT_DIR": "online",
}
PRETRAINING_OVERRIDES = {
    "MODEL.BACKBONE.ARCH": "micro_resnet",
    "MODEL.DEVICE": "cpu",
    "SOLVER.AMP.ENABLED": False,
    "DATASETS.TRAIN": "pool",
    "INPUT.SIZE": 64,
    "PRETRAIN": {"HIDDEN": 8, "EMBEDDING": 4},
    "SOLVER": {"IMS_PER_BATCH": 4, "MAX_ITER": 4},
    "OUTPUT_DIR": "byol",
}
FIT_ARGUMENTS = {
    "labeled": "labeled.json",
    "unlabeled": "pool",
    "budget": "1s",
    "overrides": _MODEL_OVERRIDES
    | {"MODEL.BACKBONE.INIT": "random", "SELFTRAIN": {"THRESHOLD": 0, "MAX_ITER": 8}},
}
