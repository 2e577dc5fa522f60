"""Chooses the teacher and the student's architecture by cross-validation on the labeled images."""

import logging
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from selftrain_det.config.scaling import with_max_iter
from selftrain_det.planning.candidates import Candidate, TeacherRequest
from selftrain_det.planning.cross_validation import FOLD_COUNT, OutOfFoldScorer
from selftrain_det.planning.trials import CandidateSkipped, Trial, TrialRunner
from selftrain_det.utils import comm
from selftrain_det.utils.errors import DownloadError, UserError

logger = logging.getLogger(__name__)
# No further candidate is tried after this fraction of the budget.
_MAX_SEARCH_FRACTION = 0.4
# Loading the pre-trained networks alone takes a quarter of this on a CPU.
_MIN_BUDGET_SECONDS = 120
# Fine-tuning converges slowly, so it gets a short trial, and a longer one if that leaves the choice
# open. These are the fractions of the budget and the maximum steps.
_SHORT_TRIAL, _LONG_TRIAL = (0.04, 500), (0.12, 2000)
# It is dropped if its AP is below this fraction of the frozen candidates', after each trial.
_SHORT_MARGIN, _LONG_MARGIN = 0.4, 0.8


@dataclass
class Selection:
    """The recipe of the run, and what the search has added to it."""

    recipe: str
    overrides: dict[str, Any]
    notes: list[str] = field(default_factory=list)
    trained_steps: int = 0
    """The steps that the teacher's initial weights have already had."""
    view_seconds: float = 0
    """The time that the features of the teacher's uncached views will take."""

    def relocate(self, directory: Path) -> Self:
        """Point to the candidates in `directory`, in case the run was moved."""
        weights = self.overrides.get("MODEL.WEIGHTS")
        if weights and Path(weights).parent.name == directory.name:
            self.overrides["MODEL.WEIGHTS"] = str(directory / Path(weights).name)
        if models := self.overrides.get("FUSION.MODELS"):
            self.overrides["FUSION.MODELS"] = [str(directory / Path(x).name) for x in models]
        return self


class TeacherSearch:
    def __init__(self, request: TeacherRequest, runner: TrialRunner) -> None:
        self.request, self.runner, self.labeled = request, runner, runner.data.labeled
        self.candidates = {candidate.name: candidate for candidate in request.candidates}
        self.trials: dict[str, Trial] = {}
        self.notes: list[str] = []
        self.fine_tuned_steps, self.fine_tuned_directory = 0, ""

    def run(self) -> Selection:
        for candidate in self.candidates.values():
            if candidate.type != "fine_tuned":
                self._try_frozen_candidate(candidate)
        if not self.trials:
            return Selection(
                self.request.default.recipe, self.request.default.overrides, self.notes
            )
        student = self._select_student()
        scorer = self._build_scorer(self.trials)
        required = self.request.required
        weights = {required: 1.0} if required else scorer.select_weights()
        if list(weights) != [student.name] and student.name in self.trials:
            self.notes.append(self._describe_teacher(scorer, weights))
        overrides = dict(student.overrides)
        # A fine-tuned teacher's scores still change, and its recipe matches box counts instead.
        is_unfinished = student.type == "fine_tuned" and list(weights) == [student.name]
        if not is_unfinished and (thresholds := scorer.select_thresholds(weights)):
            overrides["SELFTRAIN.THRESHOLD"] = thresholds[0]
            if student.type == "frozen":
                overrides["SELFTRAIN.FULL_WEIGHT_SCORE"] = thresholds[1]
        if others := [name for name in weights if name != student.name]:
            overrides["FUSION.MODELS"] = [self._train_on_all_folds(name) for name in others]
            overrides["FUSION.WEIGHTS"] = [weights.get(x, 0) for x in (student.name, *others)]
        selection = Selection(student.recipe, overrides, self.notes)
        if trial := self.trials.get(student.name):
            overrides |= trial.settings
            if student.type == "fine_tuned":
                overrides["MODEL.WEIGHTS"] = self.fine_tuned_directory
                selection.trained_steps = self.fine_tuned_steps
            else:
                # The images outside the folds get as many views in total as those in them.
                cached_count = overrides["INPUT.VIEWS_PER_IMAGE"] * len(trial.indices)
                per_image = math.ceil(cached_count / len(self.labeled))
                overrides["INPUT.VIEWS_PER_IMAGE"] = per_image
                uncached_count = per_image * (len(self.labeled) - len(trial.indices))
                selection.view_seconds = uncached_count * trial.view_seconds
        return selection

    def _try_frozen_candidate(self, candidate: Candidate) -> None:
        is_required, runner = candidate.name == self.request.required, self.runner
        try:
            if len(self.labeled) < FOLD_COUNT:
                raise CandidateSkipped(f"cross-validation needs {FOLD_COUNT} labeled images")
            is_late = (
                runner.budget.get_elapsed_seconds() > _MAX_SEARCH_FRACTION * runner.budget.seconds
            )
            if (is_late or runner.budget.seconds < _MIN_BUDGET_SECONDS) and not is_required:
                raise CandidateSkipped("the budget is too short")
            self._add_trial(candidate.name, runner.cross_validate(candidate, is_required))
        except (CandidateSkipped, DownloadError) as error:
            if is_required:
                raise UserError(str(error)) from error
            # Candidates share weights, so one missing download would be reported for each.
            if not (isinstance(error, DownloadError) and any(str(error) in x for x in self.notes)):
                self.notes.append(f"The candidate {candidate.name} was not tried: {error}")
                logger.warning(self.notes[-1])

    def _add_trial(self, name: str, trial: Trial) -> None:
        self.trials[name] = trial
        scorer = self._build_scorer([name])
        steps = "" if self.candidates[name].type == "hub" else f", after {trial.steps} steps"
        self.notes.append(
            f"The candidate {name} has {scorer.compute_ap({name: 1}):.1f} AP on "
            f"{len(scorer.indices)} labeled images that it did not train on{steps}."
        )
        logger.info(self.notes[-1])

    def _select_student(self) -> Candidate:
        """The frozen ViT or the fine-tuned model, whichever promises more."""
        frozen = next((x for x in self.candidates.values() if x.type == "frozen"), None)
        fine_tuned = next((x for x in self.candidates.values() if x.type == "fine_tuned"), None)
        if frozen is None or frozen.name not in self.trials:
            return self.request.default
        if fine_tuned is None:
            return frozen
        frozen_weights, name = self._build_scorer(self.trials).select_weights(), fine_tuned.name
        try:
            self._train_fine_tuned(fine_tuned, f"{name}_short", *_SHORT_TRIAL)
        except DownloadError as error:
            self.notes.append(f"The candidate {name} was not tried: {error}")
            return frozen
        scorer = self._build_scorer(self.trials)
        ap, frozen_ap = scorer.compute_ap({name: 1}), scorer.compute_ap(frozen_weights)
        if ap < _SHORT_MARGIN * frozen_ap:
            del self.trials[name]
            return frozen
        if ap >= frozen_ap and not self.request.required:
            # It leads after a fraction of its steps, so fusing by these scores would hold it back.
            self.trials = {name: self.trials[name]}
            return fine_tuned
        self._train_fine_tuned(fine_tuned, name, *_LONG_TRIAL, start=f"{name}_short")
        scorer = self._build_scorer(self.trials)
        is_close = scorer.compute_ap({name: 1}) >= _LONG_MARGIN * scorer.compute_ap(
            {frozen.name: 1}
        )
        return fine_tuned if is_close else frozen

    def _train_fine_tuned(
        self, candidate: Candidate, name: str, fraction: float, max_steps: int, start: str = ""
    ) -> None:
        trial = self.runner.train_without_first_fold(candidate, name, fraction, max_steps, start)
        self.fine_tuned_steps += trial.steps
        self.fine_tuned_directory = str(self.runner.directory / name)
        self._add_trial(candidate.name, trial)

    def _build_scorer(self, names: Iterable[str]) -> OutOfFoldScorer:
        trials = {name: self.trials[name] for name in names}
        shortest = min(trials.values(), key=lambda trial: trial.fold_count)
        is_scored = np.arange(len(shortest.indices)) % FOLD_COUNT < shortest.fold_count
        detections = {name: trial.get_detections(self.labeled) for name, trial in trials.items()}
        return OutOfFoldScorer(self.labeled, np.array(shortest.indices)[is_scored], detections)

    def _describe_teacher(self, scorer: OutOfFoldScorer, weights: dict[str, float]) -> str:
        members = " + ".join(f"{weight:g} x {name}" for name, weight in weights.items())
        return (
            f"The teacher is {members}, with {scorer.compute_ap(weights):.1f} AP on "
            f"{len(scorer.indices)} of those images."
        )

    def _train_on_all_folds(self, name: str) -> str:
        """The directory of a candidate that joins the teacher."""
        candidate, trial, runner = self.candidates[name], self.trials[name], self.runner
        if candidate.type == "fine_tuned":
            return self.fine_tuned_directory
        assert runner.folds is not None
        directory, cfg = runner.directory / name, runner.build_config(candidate, trial.settings)
        cfg = with_max_iter(cfg, 2 * trial.steps)
        model = runner.folds.train(cfg, np.sort(trial.indices), name)
        comm.run_on_main_process(lambda: model.write(directory))
        return str(directory)
