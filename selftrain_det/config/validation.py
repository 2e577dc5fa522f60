"""Checks that involve more than one config key."""

from functools import cache
from typing import Any

from detectron2.config import get_cfg

from selftrain_det.config.keys import KEYS, flatten
from selftrain_det.config.schema import Config
from selftrain_det.utils.errors import UserError

# Prefixes of the undeclared Detectron2 keys that nothing reads, with advice. The first match wins.
_UNUSED_PREFIXES = {
    ("MODEL.ROI_KEY", "MODEL.SEM", "MODEL.PAN"): "only boxes and instance masks are trained",
    ("MODEL.LOAD_PROPOSALS", "DATASETS."): "precomputed proposals are not supported",
    ("INPUT.M", "INPUT.CROP"): "INPUT.SIZE, WORK_SIZE and SCALE_RANGE set sizes and crops",
    ("DATALOADER.",): "images are drawn uniformly",
    ("SOLVER.WARMUP",): "the warm-up is linear",
    ("SOLVER.WEIGHT_DECAY",): "biases and normalization layers are not decayed",
    ("SOLVER.REFERENCE",): "the schedule follows SOLVER.IMS_PER_BATCH",
    ("TEST.AUG",): "SELFTRAIN.FLIP, SHIFT and ZOOM set the teacher's test-time augmentation",
    ("INPUT.", "SOLVER.", "TEST.", "CUDNN", "VIS", "GLOBAL"): "only Detectron2's trainer reads it",
}


@cache
def get_upstream_defaults() -> dict[str, Any]:
    return flatten(get_cfg())


def is_never_read(key: str) -> bool:
    return key not in KEYS and any(map(key.startswith, _UNUSED_PREFIXES))


def explain_no_effect(cfg: Config, key: str) -> str:
    """Return why `key` has no effect in `cfg`, or an empty string if it has one."""
    if key in KEYS:
        requires = KEYS[key].requires
        return f"it needs {requires.description}" if requires and not requires.is_met(cfg) else ""
    if key not in get_upstream_defaults():
        return ""
    if key.startswith("MODEL.ROI_MASK") and not cfg.MODEL.MASK_ON:
        return "it needs MODEL.MASK_ON True"
    if key.startswith("MODEL.RESNETS") and cfg.MODEL.BACKBONE.NAME.startswith("build_timm"):
        return "MODEL.BACKBONE.ARCH selects a timm backbone"
    return next((why for prefixes, why in _UNUSED_PREFIXES.items() if key.startswith(prefixes)), "")


def validate_config(cfg: Config) -> None:
    """Raise `UserError` if values contradict each other."""
    for key, bounds in (
        ("INPUT.SCALE_RANGE", cfg.INPUT.SCALE_RANGE),
        ("INPUT.RANDAUGMENT.MAGNITUDE", cfg.INPUT.RANDAUGMENT.MAGNITUDE),
    ):
        if list(bounds) != sorted(bounds):
            raise UserError(f"{key} is {bounds}, but it must be (low, high).")
    if cfg.INPUT.FORMAT == "BGR" and cfg.MODEL.BACKBONE.NAME.startswith("build_timm"):
        raise UserError("INPUT.FORMAT is BGR, but timm's backbones take RGB. Set it to RGB.")
    limits = cfg.INPUT.INTENSITY_RANGE
    if len(limits) == 2 and limits[0] >= limits[1]:
        raise UserError(f"INPUT.INTENSITY_RANGE is {limits}, but it must be (low, high).")
    settings, fusion = cfg.SELFTRAIN, cfg.FUSION
    if (fusion.MODELS or fusion.WEIGHTS) and not (
        len(fusion.WEIGHTS) == len(fusion.MODELS) + 1 and any(fusion.WEIGHTS[1:])
    ):
        raise UserError(
            f"FUSION.WEIGHTS is {fusion.WEIGHTS}, but it needs one weight for the base model and "
            f"one for each of the {len(fusion.MODELS)} FUSION.MODELS, not all 0."
        )
    if fusion.MODELS and (settings.TEACHER or settings.LABELS or settings.ONLINE):
        raise UserError("FUSION.MODELS excludes SELFTRAIN.TEACHER, LABELS and ONLINE.")
    if cfg.MODEL.MASK_ON and (fusion.MODELS or cfg.INPUT.TILE_SCALE):
        raise UserError("MODEL.MASK_ON excludes FUSION.MODELS and INPUT.TILE_SCALE.")
    if not settings.ROUNDS and (settings.TEACHER or settings.LABELS):
        raise UserError("SELFTRAIN.ROUNDS is 0, so SELFTRAIN.TEACHER and LABELS must be empty.")
    if settings.ONLINE and cfg.INPUT.TILE_SCALE:
        raise UserError("SELFTRAIN.ONLINE does not support tiles. Set INPUT.TILE_SCALE 0.")
    if settings.ONLINE and not (settings.START == "teacher" and cfg.SOLVER.EMA_DECAY):
        raise UserError(
            "SELFTRAIN.ONLINE uses the moving average of a student that starts from the teacher. "
            "Set SELFTRAIN.START teacher and SOLVER.EMA_DECAY, for example to 0.999."
        )
    if settings.ONLINE and (settings.ROUNDS > 1 or settings.LABELS):
        raise UserError(
            "SELFTRAIN.ONLINE labels each batch during training. Leave SELFTRAIN.ROUNDS at 1 "
            "and SELFTRAIN.LABELS empty, or turn it off."
        )
