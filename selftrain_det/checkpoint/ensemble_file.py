"""Combines saved models into one, whose file needs no other."""

from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from selftrain_det.checkpoint.model_file import SavedModel
from selftrain_det.config import with_overrides
from selftrain_det.modeling.ensemble import Ensemble
from selftrain_det.utils.errors import UserError
from selftrain_det.utils.file_io import compute_hash


def combine_models(models: Sequence[SavedModel], weights: Sequence[float]) -> SavedModel:
    """The ensemble of the models with a positive weight. If there is one, it is returned itself."""
    members = {model: weight for model, weight in zip(models, weights, strict=True) if weight}
    first, *others = members
    if not others:
        return first
    for other in others:
        ranges = first.cfg.INPUT.INTENSITY_RANGE, other.cfg.INPUT.INTENSITY_RANGE
        if other.classes != first.classes or ranges[0] != ranges[1]:
            raise UserError(
                f"{other.path} and {first.path} differ in their classes, the order of those, or "
                "INPUT.INTENSITY_RANGE, so they cannot be fused. Train both on the same data."
            )
    overrides = {
        "MODEL.META_ARCHITECTURE": Ensemble.__name__,
        "MODEL.ENSEMBLE.MEMBERS": [model.cfg.dump() for model in members],
        "MODEL.ENSEMBLE.WEIGHTS": list(members.values()),
        "INPUT.FORMAT": "RGB",
        "INPUT.MIN_SIZE_TEST": 0,
        "INPUT.MAX_SIZE_TEST": max(model.cfg.INPUT.MAX_SIZE_TEST for model in members),
    }
    # Members often have the same frozen ViT, and a file holds one tensor only once.
    unique: dict[str, Tensor] = {}
    state = {
        f"members.{index}.{key}": unique.setdefault(_hash_tensor(value), value)
        for index, model in enumerate(members)
        for key, value in model.weights.items()
    }
    cfg = with_overrides(first.cfg, overrides)
    return SavedModel(Path(), cfg, state, first.classes, first.category_ids)


def _hash_tensor(tensor: Tensor) -> str:
    return compute_hash(f"{tensor.dtype}{tensor.shape}", tensor.contiguous().numpy())
