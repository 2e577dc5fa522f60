"""Trains each candidate teacher on folds of the labeled images, within a part of the budget."""

import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from selftrain_det.checkpoint.model_file import SavedModel
from selftrain_det.config import Config, read_config, with_overrides
from selftrain_det.config.scaling import with_max_iter
from selftrain_det.data.validation import ValidatedData
from selftrain_det.engine.stage import build_trainer
from selftrain_det.evaluation.detector import measure_latency
from selftrain_det.modeling.derived_config import complete_config
from selftrain_det.planning.budget import Budget
from selftrain_det.planning.candidates import Candidate
from selftrain_det.planning.cross_validation import FOLD_COUNT, Folds
from selftrain_det.planning.geometry import plan_geometry
from selftrain_det.planning.timing import time_step
from selftrain_det.structures.dataset import DetectionDataset
from selftrain_det.utils import comm
from selftrain_det.utils.file_io import write_json

# Fractions of the budget: for the features of whole images, for those of augmented views, and for
# the steps of all folds.
_IMAGE_FRACTION, _VIEW_FRACTION, _FOLD_FRACTION = 0.1, 0.05, 0.035
# A candidate is left out if scoring it on the validation set would take more than this.
_MAX_VALIDATION_FRACTION = 0.4
_MAX_IMAGE_COUNT, _MAX_VIEW_COUNT, _MAX_VIEWS_PER_IMAGE = 600, 4000, 64
_MIN_STEPS = 10
_TRIAL_FILE = "trial.json"


@dataclass
class Trial:
    """A candidate's result, as it is stored."""

    request: str
    settings: dict[str, Any]
    """The overrides that were derived for it."""
    steps: int
    fold_count: int
    """The first folds, on which it was scored."""
    indices: list[int]
    """`Folds.indices`."""
    detections: list[list[float]]
    """Out of fold, as rows of image index, four corners, class and score."""
    seconds: float
    """The time since the start of the command."""
    view_seconds: float = 0
    """The time that the features of one augmented view take."""

    def get_detections(self, labeled: DetectionDataset) -> DetectionDataset:
        rows = np.reshape(self.detections, (-1, 7))
        indices, labels = rows[:, 0].astype(int), rows[:, 5].astype(np.int32)
        return labeled.replace_boxes(indices, rows[:, 1:5], labels, rows[:, 6])


def estimate_view_seconds(cfg: Config, labeled: DetectionDataset, latency: float) -> float:
    """The time for the frozen features of a crop, from the `latency` for a whole image."""
    scaled_area = float(np.mean(labeled.sizes.min(axis=1) / labeled.sizes.max(axis=1)))
    return latency * min((cfg.INPUT.SIZE / cfg.INPUT.WORK_SIZE) ** 2 / scaled_area, 1)


def count_views_per_image(view_count: float, image_count: int) -> int:
    return min(math.ceil(min(view_count, _MAX_VIEW_COUNT) / image_count), _MAX_VIEWS_PER_IMAGE)


class CandidateSkipped(Exception):
    """The candidate cannot be tried with this budget or data."""


@dataclass
class TrialRunner:
    directory: Path
    request: str
    """A fingerprint of everything that a stored trial depends on."""
    data: ValidatedData
    user_overrides: dict[str, Any]
    """For a candidate that may become the student."""
    device_type: str
    budget: Budget
    shared_overrides: dict[str, Any] = field(default_factory=dict)
    """For every candidate."""
    folds: Folds | None = None

    def build_config(self, candidate: Candidate, settings: dict[str, Any]) -> Config:
        user_overrides = {} if candidate.type == "hub" else self.user_overrides
        cfg = read_config(candidate.recipe, self.shared_overrides | candidate.overrides)
        cfg = with_overrides(cfg, settings | user_overrides)
        return complete_config(cfg, *filter(None, (self.data.labeled, self.data.validation)))

    def read_trial(self, name: str) -> Trial | None:
        fields = comm.read_json_if_exists(self.directory / name / _TRIAL_FILE)
        if not fields or fields["request"] != self.request:
            return None
        trial = Trial(**fields)
        self.folds = Folds(self.data.labeled, np.array(trial.indices))
        self.budget.count_elapsed(trial.seconds)
        return trial

    def cross_validate(self, candidate: Candidate, is_required: bool) -> Trial:
        """For a candidate with frozen features, which the folds share."""
        if trial := self.read_trial(candidate.name):
            return trial
        labeled, settings = self.data.labeled, self._plan_geometry(candidate)
        cfg = self.build_config(candidate, settings)
        trainer, detector = build_trainer(cfg, labeled.take(np.arange(1)))
        paths = [labeled.get_path(index) for index in range(2)]
        latency = measure_latency(SavedModel.from_detector(detector, cfg, labeled), paths)
        latency = comm.all_gather_objects(latency)[0]
        scoring_seconds = latency * len(self.data.validation or ()) / comm.get_world_size()
        if scoring_seconds > _MAX_VALIDATION_FRACTION * self.budget.seconds and not is_required:
            raise CandidateSkipped(f"scoring it would take {scoring_seconds:.0f} s")
        folds = self._get_folds(cfg.SEED, _IMAGE_FRACTION * self.budget.seconds / latency)
        view_seconds, steps = 0.0, cfg.SOLVER.MAX_ITER
        if cfg.INPUT.VIEWS_PER_IMAGE:
            view_seconds = estimate_view_seconds(cfg, labeled, latency)
            view_count = _VIEW_FRACTION * self.budget.seconds / view_seconds
            settings["INPUT.VIEWS_PER_IMAGE"] = count_views_per_image(
                view_count, len(folds.indices)
            )
        if trainer.has_trainable_weights:
            seconds = _FOLD_FRACTION * self.budget.seconds / FOLD_COUNT
            steps = min(steps, max(_MIN_STEPS, round(seconds / time_step(trainer, 0))))
        cfg = with_max_iter(self.build_config(candidate, settings), steps)
        models = [
            folds.train(cfg, np.setdiff1d(folds.indices, folds.get_held_out(n)), candidate.name)
            for n in range(FOLD_COUNT)
        ]
        return self._record(candidate.name, settings, steps, models, float(view_seconds))

    def train_without_first_fold(
        self, candidate: Candidate, name: str, fraction: float, max_steps: int, start: str = ""
    ) -> Trial:
        """For a candidate whose folds would share nothing. Its model is kept, to be trained on.

        It trains for `fraction` of the budget, from the model of the trial named `start`.
        """
        if trial := self.read_trial(name):
            return trial
        labeled, settings = self.data.labeled, self._plan_geometry(candidate)
        weights = {"MODEL.WEIGHTS": str(self.directory / start)} if start else {}
        cfg = self.build_config(candidate, settings | weights)
        folds = self._get_folds(cfg.SEED, math.inf)
        step_seconds = time_step(build_trainer(cfg, labeled)[0], 0)
        steps = min(
            max_steps, max(_MIN_STEPS, round(fraction * self.budget.seconds / step_seconds))
        )
        indices = np.setdiff1d(np.arange(len(labeled)), folds.get_held_out(0))
        cfg = with_overrides(with_max_iter(cfg, steps), {"SEED": cfg.SEED + 1 + bool(start)})
        model = folds.train(cfg, indices, name)
        comm.run_on_main_process(lambda: model.write(self.directory / name))
        return self._record(name, settings, steps, [model])

    def _plan_geometry(self, candidate: Candidate) -> dict[str, Any]:
        # The hub detector takes the student's size, so that both use the same cached tokens.
        cfg = read_config(candidate.recipe, self.shared_overrides)
        cfg.INPUT.WORK_SIZE = int(self.user_overrides.get("INPUT.WORK_SIZE", 0))
        arguments = self.data.labeled, cfg, self.device_type, comm.get_world_size()
        settings = plan_geometry(
            *arguments, is_frozen=(is_frozen := candidate.type != "fine_tuned")
        )
        if is_frozen and cfg.INPUT.RANDOM_FLIP == "any":
            # A frozen network has learned from upright photos, and cannot adapt to others.
            settings["INPUT.RANDOM_FLIP"] = "horizontal"
        return settings

    def _get_folds(self, seed: int, max_count: float) -> Folds:
        """The first candidate, which is the slowest, limits the images of all."""
        if self.folds is None:
            order = np.random.default_rng(seed).permutation(len(self.data.labeled))
            count = max(round(min(max_count, _MAX_IMAGE_COUNT)), 2 * FOLD_COUNT)
            self.folds = Folds(self.data.labeled, order[:count])
        return self.folds

    def _record(
        self,
        name: str,
        settings: dict[str, Any],
        steps: int,
        models: list[SavedModel],
        view_seconds: float = 0,
    ) -> Trial:
        assert self.folds is not None
        result = self.folds.detect(models, f"Scoring {name}")
        columns = result.image_indices, result.boxes, result.labels, result.confidences
        trial = Trial(
            self.request,
            settings,
            steps,
            len(models),
            self.folds.indices.tolist(),
            np.column_stack(columns).round(4).tolist(),
            self.budget.get_elapsed_seconds(),
            view_seconds,
        )
        path = self.directory / name / _TRIAL_FILE
        comm.run_on_main_process(lambda: write_json(path, asdict(trial), indent=None))
        return trial
