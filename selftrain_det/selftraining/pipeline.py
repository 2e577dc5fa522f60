"""Teacher, pseudo-labels, student and control, as stages in one run directory."""

import logging
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from selftrain_det.checkpoint.ensemble_file import combine_models
from selftrain_det.checkpoint.model_file import SavedModel
from selftrain_det.config import Config
from selftrain_det.config.scaling import with_max_iter
from selftrain_det.data.image_files import ImageFiles
from selftrain_det.data.validation import ValidatedData, require_unlabeled_images
from selftrain_det.engine.stage import EARLY_STOP_FILE, SUPERVISED, Recipe, train_stage
from selftrain_det.evaluation.detector import build_evaluator
from selftrain_det.modeling.tta import Tta
from selftrain_det.selftraining import recipe
from selftrain_det.selftraining.filters import apply_filters, build_filters, get_min_score
from selftrain_det.selftraining.guard import CollapseError, require_no_collapse
from selftrain_det.selftraining.labeling import LabelingSettings, label_images
from selftrain_det.selftraining.models import RunModels, get_student_weight
from selftrain_det.selftraining.scores import format_score_distribution
from selftrain_det.selftraining.stage_schedule import StageSchedule
from selftrain_det.selftraining.store import LabelStore
from selftrain_det.selftraining.summary import summarize_round
from selftrain_det.structures.dataset import DetectionDataset
from selftrain_det.structures.results import RoundSummary
from selftrain_det.utils import comm
from selftrain_det.utils.errors import UserError
from selftrain_det.utils.run_files import BASE_DIRECTORY, CANDIDATES_DIRECTORY
from selftrain_det.utils.shard import Shard

logger = logging.getLogger(__name__)
_NOTEWORTHY_SCALE = 0.75


@dataclass
class SelfTrainingResult:
    models: RunModels
    rounds: list[RoundSummary] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    pseudo_labels: DetectionDataset | None = None
    """The last teacher's boxes, before the filters."""


class SelfTraining:
    """`files` are labeled. The student trains on those of them that are in `data.unlabeled`.

    Without `files`, only the teacher is trained.
    """

    def __init__(self, cfg: Config, data: ValidatedData, files: ImageFiles | None) -> None:
        self.cfg, self.settings, self.data, self.files = cfg, cfg.SELFTRAIN, data, files
        self.directory, self.models = Path(cfg.OUTPUT_DIR), RunModels(cfg, data.validation)
        self.filters = build_filters(cfg, data.labeled)
        self.min_score = get_min_score(self.filters)
        self.result, self.image_count = SelfTrainingResult(self.models), len(files or ())
        self.schedule, self.fused_names = StageSchedule(self.directory), list[str]()
        self.start_model: SavedModel | None = None
        self.student: SavedModel | None = None

    def run(self) -> SelfTrainingResult:
        if self.files is None:
            self._get_teacher()
            return self.result
        self.usable_files = require_unlabeled_images(self.data)
        teacher = self._get_teacher()
        try:
            if teacher is not None and self.settings.ONLINE:
                self._train_online(teacher)
            else:
                self._train_rounds(teacher, self.files)
        except CollapseError as error:
            count = len(self.result.rounds) - 1
            kept = f"The student of round {count} is kept" if count else "No student was trained"
            self.result.notes.append(f"{kept}: {error}.")
        self._train_control()
        if self.student is not None:
            self.models.add("student", self.student)
        for name in ("student", "control"):
            if self.fused_names and name in self.models.models:
                members = [name, *self.fused_names]
                self.models.add_ensemble(f"{name}_ensemble", members, self._get_final_weights())
        return self.result

    def _get_teacher(self) -> SavedModel | None:
        # The teacher keeps its length. This starts the measurement of the machine's speed.
        self.schedule.decide_steps("teacher", self.cfg.SOLVER.MAX_ITER)
        if self.settings.TEACHER:
            self.start_model = self._read_model(self.settings.TEACHER)
        elif self.settings.LABELS and self.settings.START == "init":
            return None
        else:
            others = list(map(self._read_model, self.cfg.FUSION.MODELS))
            self.start_model = self._train(BASE_DIRECTORY if others else "teacher", self.cfg)
            if others:
                return self._fuse_teacher(self.start_model, others)
        return self.models.add("teacher", self.start_model)

    def _read_model(self, run: str) -> SavedModel:
        model = SavedModel.read(run)
        model.copy_runtime_settings(self.cfg)
        model.cfg.MODEL.MASK_ON &= self.cfg.MODEL.MASK_ON
        model.require_classes_of(self.data.labeled)
        return model

    def _fuse_teacher(self, base: SavedModel, others: list[SavedModel]) -> SavedModel:
        self.models.add(BASE_DIRECTORY, base)
        self.fused_names.append(BASE_DIRECTORY)
        for number, model in enumerate(others, 1):
            is_candidate = model.path.parents[1] == self.directory.absolute() / CANDIDATES_DIRECTORY
            self.fused_names.append(model.path.parent.name if is_candidate else f"fused_{number}")
            self.models.add(self.fused_names[-1], model)
        return self.models.add_ensemble("teacher", self.fused_names, self.cfg.FUSION.WEIGHTS)

    def _get_final_weights(self) -> list[float]:
        """For a student or a control, followed by the teacher's members.

        It takes the base model's weight. That model stays at half of it: a student imitates the
        other members, so it adds less diversity.
        """
        base, *others = self.cfg.FUSION.WEIGHTS
        return [get_student_weight(base, others), base / 2, *others]

    def _train(self, name: str, cfg: Config, stage_recipe: Recipe = SUPERVISED) -> SavedModel:
        title, evaluate = name.replace("_", " ").capitalize(), build_evaluator(self.data.validation)
        directory = self.directory / name
        model = train_stage(directory, title, cfg, self.data.labeled, stage_recipe, evaluate)
        if (directory / EARLY_STOP_FILE).exists():
            self.result.notes.append((directory / EARLY_STOP_FILE).read_text())
        return model

    def _derive_config(self, name: str, start: SavedModel | None, planned_steps: int) -> Config:
        """A student's or the control's config. They share initialization and learning rate."""
        cfg = with_max_iter(self.cfg, steps := self.schedule.decide_steps(name, planned_steps))
        cfg.SELFTRAIN.MAX_ITER = self.settings.MAX_ITER
        if start is not None and self.settings.START == "teacher":
            cfg.MODEL.WEIGHTS = str(start.path)
        if steps < _NOTEWORTHY_SCALE * planned_steps:
            self.result.notes.append(
                f"To keep the budget, {name} had {steps} of its {planned_steps} planned steps."
            )
        return cfg

    def _train_control(self) -> None:
        """Before the student, which can then be shortened without making the comparison unfair."""
        if self.settings.CONTROL and "control" not in self.models.models:
            steps = recipe.count_control_steps(self.cfg, self.image_count)
            cfg = self._derive_config("control", self.start_model, steps)
            cfg.SOLVER.IMS_PER_BATCH = recipe.get_control_batch_size(self.cfg)
            cfg.MODEL.MASK_ON &= self.data.labeled.masks is not None
            self.models.add("control", self._train("control", cfg))

    def _train_rounds(self, teacher: SavedModel | None, files: ImageFiles) -> None:
        if (count := self.schedule.decide_image_count(len(files))) < len(files):
            files = self.usable_files.sample(count, self.cfg.SEED)
        steps = recipe.count_student_steps(self.cfg)
        for number in range(1, self.settings.ROUNDS + 1):
            if teacher is None or (number == 1 and self.settings.LABELS):
                store = LabelStore(self.settings.LABELS)
            else:
                store = self._label(teacher, files, number)
            if number == 1 and not self.settings.LABELS:
                # It includes deleted images, so that the control's length does not change.
                self.image_count = store.manifest["pool_size"]
            pseudo_labels = self._select_labels(store, f"Round {number}")
            self._require_usable_labels(store)
            self._train_control()
            name = recipe.get_student_name(self.cfg, number)
            teacher = self.student = self._train(
                name,
                self._derive_config(name, self.student or self.start_model, steps),
                recipe.build_offline_recipe(self.cfg, pseudo_labels),
            )
            if self.fused_names:
                others = [self.models.models[name] for name in self.fused_names]
                teacher = combine_models([self.student, *others], self._get_final_weights())

    def _train_online(self, teacher: SavedModel) -> None:
        sample = self.usable_files.sample(recipe.ONLINE_SAMPLE_SIZE, self.cfg.SEED)
        self._select_labels(store := self._label(teacher, sample, 1), "First teacher")
        self._require_usable_labels(store)
        self._train_control()
        self.student = self._train(
            "student",
            self._derive_config("student", teacher, recipe.count_student_steps(self.cfg)),
            recipe.build_online_recipe(self.cfg, self.data.labeled, self.usable_files),
        )
        self._select_labels(self._label(self.student, sample, 2), "Last teacher")

    def _label(self, teacher: SavedModel, files: ImageFiles, round_number: int) -> LabelStore:
        name = "labels" if round_number == 1 else f"labels_{round_number}"
        store = LabelStore(self.directory / name)
        # A run that stopped before its student may be resumed with another threshold.
        threshold = comm.run_on_main_process(
            lambda: store.min_score if store.exists else self.min_score
        )
        if self.min_score < threshold:
            threshold = self.min_score
            store = LabelStore(self.directory / f"{name}_from_{threshold:g}")
        settings = LabelingSettings.for_teacher(threshold, Tta.from_config(self.cfg))
        label_images(teacher, files, store, settings, Shard())
        return store

    def _select_labels(self, store: LabelStore, title: str) -> DetectionDataset:
        if self.min_score < store.min_score:
            logger.info(f"{store.directory} has no scores below {store.min_score:g}.")
        stored, labeled = store.read(self.min_score), self.data.labeled
        labeled.require_classes_in(stored.classes, f"the label store {store.directory}")
        is_usable = pc.is_in(stored.names, self.usable_files.names).to_numpy(zero_copy_only=False)
        if not is_usable.all():
            stored = stored.take(np.flatnonzero(is_usable))
        stored = stored.remap_classes(labeled)
        stored = stored if self.cfg.MODEL.MASK_ON else replace(stored, masks=None)
        selected = apply_filters(self.filters, stored)
        summary = summarize_round(title, stored, selected, self.settings.THRESHOLD)
        self.result.rounds.append(summary)
        self.result.pseudo_labels = stored
        logger.info(f"{title}: {summary.box_counts.sum()} pseudo boxes in {len(selected)} images.")
        return selected

    def _require_usable_labels(self, store: LabelStore) -> None:
        first, latest = self.result.rounds[0], self.result.rounds[-1]
        if not latest.box_counts.any():
            cause = f"no pseudo box passes the filters at threshold {self.settings.THRESHOLD:g}"
            if self.settings.GUARD:
                raise CollapseError(cause)
            raise UserError(
                f"Stopping before the student: {cause}.\n{format_score_distribution(store.read())}"
                "\nLower SELFTRAIN.THRESHOLD and run the command again, or train a better teacher."
            )
        if self.settings.GUARD and latest is not first:
            require_no_collapse(latest.confident_per_image, first.confident_per_image)
