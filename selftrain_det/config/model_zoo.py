"""Translates the configs of Detectron2's model zoo, and those that users derive from them."""

import logging
from collections.abc import Mapping
from typing import Any

from selftrain_det.config.keys import KEYS
from selftrain_det.config.validation import get_upstream_defaults, is_never_read
from selftrain_det.config.values import convert_value
from selftrain_det.utils.errors import UserError

logger = logging.getLogger(__name__)
_SIZE_KEYS = "INPUT.MIN_SIZE_TRAIN", "INPUT.MAX_SIZE_TRAIN"
# Upstream sets the shorter edge, and we set the longer. They agree for an image of this shape.
_ASPECT_RATIO = 4 / 3
# These describe no recipe, so they have our defaults unless the config changes them.
_RUNTIME_KEYS = "SEED", "MODEL.DEVICE", "DATALOADER.NUM_WORKERS", "SOLVER.AMP.ENABLED"
_FIXED_VALUES = {"MODEL.KEYPOINT_ON": False, "DATALOADER.FILTER_EMPTY_ANNOTATIONS": False}
_OTHER_TASKS = "ProposalNetwork", "SemanticSegmentor", "PanopticFPN"


def is_upstream_config(values: Mapping[str, Any]) -> bool:
    """Whether a file with no `_BASE_` was written for Detectron2 itself."""
    backbone = str(values.get("MODEL.BACKBONE.NAME", ""))
    return "VERSION" in values and not (has_own_keys(values) or backbone.startswith("build_timm"))


def has_own_keys(values: Mapping[str, Any]) -> bool:
    return any(key in KEYS and key not in get_upstream_defaults() for key in values)


def translate_config(declared: Mapping[str, Any], source: str) -> dict[str, Any]:
    """Every upstream key, as it is declared or by upstream's default, and ours that follow."""
    defaults = get_upstream_defaults()
    values = defaults | {
        key: convert_value(key, x, defaults[key], check_range=False) if key in defaults else x
        for key, x in declared.items()
        if key not in _FIXED_VALUES
    }
    if values["MODEL.META_ARCHITECTURE"] in _OTHER_TASKS or values["MODEL.LOAD_PROPOSALS"]:
        raise UserError(
            f"{source} does not train a detector from images and boxes alone. Choose a config of "
            "Faster R-CNN, Mask R-CNN or RetinaNet."
        )
    changed = [key for key in defaults if values[key] != defaults[key] and key not in _SIZE_KEYS]
    ignored = [key for key in _FIXED_VALUES if declared.get(key)]
    if ignored := ignored + list(filter(is_never_read, changed)):
        logger.info(f"These keys of {source} have no effect: {', '.join(ignored)}.")
    values |= {key: KEYS[key].default for key in _RUNTIME_KEYS if key not in changed}
    recipe = {"INPUT.AUGMENT": "S1", "MODEL.RETINANET.BOX_LOSS_WEIGHT": 1.0}
    return values | _FIXED_VALUES | recipe | _convert_sizes(values)


def translate_overrides(values: Mapping[str, Any], upstream: dict[str, Any]) -> dict[str, Any]:
    """Replace any training sizes in a later layer. `upstream` has those so far, and is updated."""
    if not (sizes := {key: values[key] for key in _SIZE_KEYS if key in values}):
        return dict(values)
    upstream |= {key: convert_value(key, x, upstream[key]) for key, x in sizes.items()}
    return _convert_sizes(upstream) | {key: x for key, x in values.items() if key not in sizes}


def _convert_sizes(values: Mapping[str, Any]) -> dict[str, Any]:
    short_edges, limit = (values[key] for key in _SIZE_KEYS)
    if not short_edges or not all(isinstance(x, int) and x > 0 for x in (*short_edges, limit)):
        raise UserError(f"{' and '.join(_SIZE_KEYS)} must be positive integers.")
    low, high = (min(_ASPECT_RATIO * x, limit) for x in (min(short_edges), max(short_edges)))
    return {"INPUT.SIZE": round(high), "INPUT.SCALE_RANGE": (round(low / high, 3), 1.0)}
