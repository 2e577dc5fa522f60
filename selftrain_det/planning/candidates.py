"""The candidate teachers of `fit`, and what `--teacher` names."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import timm

from selftrain_det.backbones.transformer import is_vision_transformer
from selftrain_det.config import read_config
from selftrain_det.utils.errors import UserError, format_suggestions

FINE_TUNED_RECIPES = {"cpu": "base/fit.yaml", "cuda": "base/fit_gpu.yaml"}
FROZEN_RECIPE, HUB_RECIPE = "base/fit_frozen.yaml", "base/hub_detector.yaml"
_FINE_TUNED_HUB_RECIPE = "base/hub_detector_gpu.yaml"
# An override of one of these keys describes the model or its training, which is then not searched.
_FIXING_PREFIXES = (
    "MODEL.",
    "FUSION.",
    "JOINT.",
    "SOLVER.MAX_ITER",
    *(f"SELFTRAIN.{key}" for key in ("TEACHER", "LABELS", "ONLINE")),
)


@dataclass(frozen=True)
class Candidate:
    name: str
    """Its key in results.json, and its directory's name."""
    type: Literal["hub", "frozen", "fine_tuned"]
    """A hub detector, a small detector on a frozen ViT, or RetinaNet with all its weights."""
    recipe: str
    overrides: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class TeacherRequest:
    default: Candidate
    """The model that is trained if nothing is cross-validated."""
    candidates: list[Candidate] = field(default_factory=list)
    required: str = ""
    """The name of the candidate that must be the teacher."""


def parse_teacher(teacher: str, user_overrides: dict[str, Any], device_type: str) -> TeacherRequest:
    recipe = FINE_TUNED_RECIPES[device_type]
    fine_tuned = Candidate("fine_tuned", "fine_tuned", recipe)
    frozen = Candidate("frozen_vit", "frozen", FROZEN_RECIPE)
    is_fixed = _fixes_recipe(user_overrides)
    students = [] if is_fixed else [frozen, fine_tuned]
    if teacher == "auto":
        hubs = [Candidate("hub_detector", "hub", HUB_RECIPE)]
        if device_type == "cuda":
            hubs.append(Candidate("fine_tuned_hub_detector", "hub", _FINE_TUNED_HUB_RECIPE))
        return TeacherRequest(fine_tuned, [] if is_fixed else hubs + students)
    path, name = Path(teacher).expanduser(), teacher.removeprefix("timm/")
    if path.exists() and not (path / "config.json").exists():
        # The run may have any architecture, so the student starts afresh.
        settings = {"TEACHER": str(path), "START": "init", "AUGMENT": True, "ROUNDS": 1}
        overrides = {f"SELFTRAIN.{key}": value for key, value in settings.items()}
        return TeacherRequest(Candidate("fine_tuned", "fine_tuned", recipe, overrides))
    if timm.is_model(name):
        arch = name.partition(".")[0]
        if is_vision_transformer(arch):
            init = name if "." in name else f"{arch}.{_get_default_tag(arch)}"
            overrides = {"MODEL.BACKBONE.ARCH": arch, "MODEL.BACKBONE.INIT": init}
            frozen = Candidate(frozen.name, "frozen", FROZEN_RECIPE, overrides)
            return TeacherRequest(frozen, [frozen], frozen.name)
        init = name if "." in name else "imagenet"
        overrides = {"MODEL.BACKBONE.ARCH": arch, "MODEL.BACKBONE.INIT": init}
        return TeacherRequest(Candidate("fine_tuned", "fine_tuned", recipe, overrides))
    if not path.exists() and (teacher.count("/") != 1 or teacher.startswith((".", "/", "~"))):
        raise UserError(
            f"The teacher {teacher!r} is neither auto, an existing run, a timm backbone nor a "
            f"Hugging Face detector (owner/name).{format_suggestions(name, timm.list_models())}"
        )
    hub_recipe = _FINE_TUNED_HUB_RECIPE if device_type == "cuda" else HUB_RECIPE
    hub = Candidate("hub_detector", "hub", hub_recipe, {"MODEL.HUB.NAME": teacher})
    return TeacherRequest(fine_tuned, [hub, *students], hub.name)


def _fixes_recipe(user_overrides: dict[str, Any]) -> bool:
    try:
        read_config(FROZEN_RECIPE, user_overrides)
    except UserError:  # A key that has an effect only in the fine-tuned recipe.
        return True
    return any(key.startswith(_FIXING_PREFIXES) and key != "MODEL.DEVICE" for key in user_overrides)


def _get_default_tag(arch: str) -> str | None:
    return getattr(timm.get_pretrained_cfg(arch), "tag", None)
