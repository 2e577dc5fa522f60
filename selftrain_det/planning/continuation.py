"""`fit --init-from`: a run that continues from an earlier one's models, with no search."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from selftrain_det.checkpoint.model_file import SavedModel, find_trainable_model
from selftrain_det.config import Config, read_config, with_overrides
from selftrain_det.config.keys import flatten
from selftrain_det.config.validation import explain_no_effect
from selftrain_det.evaluation.detector import measure_latency
from selftrain_det.modeling.derived_config import complete_config
from selftrain_det.planning.candidates import FINE_TUNED_RECIPES, FROZEN_RECIPE
from selftrain_det.planning.cross_validation import train_in_memory
from selftrain_det.planning.geometry import plan_geometry
from selftrain_det.planning.teacher_search import Selection
from selftrain_det.planning.trials import TrialRunner, count_views_per_image, estimate_view_seconds
from selftrain_det.selftraining.models import get_student_weight
from selftrain_det.structures.dataset import sample_indices
from selftrain_det.utils import comm
from selftrain_det.utils.file_io import read_json
from selftrain_det.utils.run_files import CANDIDATES_DIRECTORY, PLAN_FILE, RESULTS_FILE

# The weights are valid only with these keys, and those under MODEL.
_INHERITED_KEYS = (
    "MODEL.",
    "INPUT.FORMAT",
    *(f"INPUT.{x}" for x in ("SIZE", "WORK_SIZE", "TILE_SCALE", "RANDOM_FLIP", "INTENSITY_RANGE")),
    *(f"SOLVER.{x}" for x in ("PRETRAINED_LR_FACTOR", "LAYER_DECAY")),
)
_THRESHOLD_KEYS = "SELFTRAIN.THRESHOLD", "SELFTRAIN.FULL_WEIGHT_SCORE"
# Fractions of the budget, for the frozen features of whole images and of augmented views.
_IMAGE_FRACTION, _VIEW_FRACTION = 0.2, 0.12


@dataclass(frozen=True)
class EarlierRun:
    directory: Path
    model: SavedModel
    """Its best model that can be trained."""
    plan: Config | None

    @classmethod
    def read(cls, run: str | Path) -> Self:
        path = Path(run).expanduser().absolute()
        model = SavedModel.read(find_trainable_model(path))
        plan = read_config(path / PLAN_FILE) if (path / PLAN_FILE).is_file() else None
        return cls(path if path.is_dir() else path.parent, model, plan)

    def select_recipe(self, device_type: str) -> Selection:
        """The recipe for its architecture, with the keys that its weights depend on."""
        cfg = self.model.cfg
        is_frozen = cfg.MODEL.META_ARCHITECTURE == "PointDetector"
        recipe = FROZEN_RECIPE if is_frozen else FINE_TUNED_RECIPES[device_type]
        defaults = flatten(read_config(recipe))
        overrides: dict[str, Any] = {
            key: value
            for key, value in flatten(cfg).items()
            if key.startswith(_INHERITED_KEYS)
            and (value != defaults.get(key) or key.startswith("INPUT."))
            and not explain_no_effect(cfg, key)
        }
        overrides.pop("MODEL.DEVICE", None)
        overrides["INPUT.WORK_SIZE"] = cfg.INPUT.WORK_SIZE or cfg.INPUT.SIZE
        overrides["MODEL.WEIGHTS"] = str(self.model.path)
        note = (
            f"The teacher, and so the student and the control, start from {self.model.path}. The "
            "verdict is about what the unlabeled images add in this run."
        )
        return Selection(recipe, overrides, [note], cfg.SOLVER.MAX_ITER)

    def complete_selection(self, selection: Selection, runner: TrialRunner) -> Selection:
        """Add the batch size, the views, and the teacher's other members after refitting."""
        overrides, labeled, seconds = (
            selection.overrides,
            runner.data.labeled,
            runner.budget.seconds,
        )
        cfg = with_overrides(read_config(selection.recipe), overrides)
        is_frozen = selection.recipe == FROZEN_RECIPE
        world_size = comm.get_world_size()
        geometry = plan_geometry(labeled, cfg, runner.device_type, world_size, is_frozen=is_frozen)
        overrides |= {k: x for k, x in geometry.items() if k.startswith(("SOLVER.", "SELFTRAIN."))}
        if is_frozen:
            latency = self._measure_latency(self.model, runner)
            view_seconds = estimate_view_seconds(cfg, labeled, latency)
            count = count_views_per_image(_VIEW_FRACTION * seconds / view_seconds, len(labeled))
            overrides["INPUT.VIEWS_PER_IMAGE"] = count
            selection.view_seconds = count * len(labeled) * view_seconds
        if self.plan and (is_frozen or self.plan.FUSION.MODELS):
            settings = flatten(self.plan)
            overrides |= {key: settings[key] for key in _THRESHOLD_KEYS}
        if self.plan and self.plan.FUSION.MODELS:
            overrides["FUSION.MODELS"] = [self._refit(x, runner) for x in self.plan.FUSION.MODELS]
            base, *others = self.plan.FUSION.WEIGHTS
            results = self.directory / RESULTS_FILE
            if results.is_file() and read_json(results)["delivered"].endswith("_ensemble"):
                base = get_student_weight(base, others)  # The base model continues that student.
            overrides["FUSION.WEIGHTS"] = [base, *others]
        return selection

    def _measure_latency(self, model: SavedModel, runner: TrialRunner) -> float:
        model.copy_runtime_settings(with_overrides(model.cfg, runner.shared_overrides))
        latency = measure_latency(model, [runner.data.labeled.get_path(0)] * 2)
        return comm.all_gather_objects(latency)[0]

    def _refit(self, run: str, runner: TrialRunner) -> str:
        """Train a member of the earlier teacher on the new labels. Return its directory."""
        name, labeled = Path(run).name, runner.data.labeled
        moved = self.directory / CANDIDATES_DIRECTORY / name
        member = SavedModel.read(moved if moved.is_dir() else run)
        if member.cfg.MODEL.HUB.NAME and not member.cfg.MODEL.HUB.FINE_TUNE:
            count = _IMAGE_FRACTION * runner.budget.seconds / self._measure_latency(member, runner)
            labeled = labeled.take(sample_indices(len(labeled), math.ceil(count) / len(labeled), 0))
        cfg = with_overrides(member.cfg, runner.shared_overrides)
        cfg = complete_config(cfg, *filter(None, (labeled, runner.data.validation)))
        model = train_in_memory(cfg, labeled, name)
        comm.run_on_main_process(lambda: model.write(runner.directory / name))
        return str(runner.directory / name)
