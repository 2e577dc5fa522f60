"""Measures each kind of work on this machine, and predicts the duration of a run."""

import time
from dataclasses import dataclass

import numpy as np

from selftrain_det.checkpoint.model_file import SavedModel
from selftrain_det.config import Config, with_overrides
from selftrain_det.data.image_files import ImageFiles
from selftrain_det.data.intensity_sampling import ImageSource
from selftrain_det.engine.predictor import Predictor
from selftrain_det.engine.stage import build_trainer
from selftrain_det.engine.trainer import Trainer
from selftrain_det.evaluation.detector import estimate_tiled_latency
from selftrain_det.modeling.tta import Tta
from selftrain_det.selftraining import recipe
from selftrain_det.selftraining.stage_schedule import LABELING_STAGE, Stage
from selftrain_det.structures.dataset import DetectionDataset
from selftrain_det.utils import comm

_CACHED_STEP_COUNT = 6


@dataclass(frozen=True)
class StageTimings:
    """Seconds for a step of each stage, for one view of an image, and for building a stage."""

    teacher: float
    student: float
    control: float
    labeling: float
    evaluation: float
    setup: float
    frozen: float = 0
    """For an image's frozen features, which are computed once, and the teacher's other members."""

    def estimate_stages(
        self, cfg: Config, unlabeled_count: int, validation_count: int
    ) -> list[Stage]:
        """In the order in which they run."""
        settings, teacher_steps = cfg.SELFTRAIN, cfg.SOLVER.MAX_ITER
        setup, scoring = 2 * self.setup, validation_count * self.evaluation
        teacher_seconds = 0 if settings.TEACHER else teacher_steps * self.teacher
        first_scoring = setup + scoring + validation_count * self.frozen
        if not settings.ROUNDS:
            return [Stage("teacher", teacher_steps, teacher_seconds, first_scoring)]
        count = min(unlabeled_count, cfg.DATASETS.UNLABELED_LIMIT or unlabeled_count)
        labeled_count = min(count, recipe.ONLINE_SAMPLE_SIZE) if settings.ONLINE else count
        labeling = setup + labeled_count * Tta.from_config(cfg).cost * self.labeling
        first_labeling = labeling + labeled_count * self.frozen
        stages = [Stage("teacher", teacher_steps, teacher_seconds, first_scoring)]
        if settings.ONLINE or settings.LABELS:
            stages[0].other_seconds += first_labeling
        else:
            stages.append(Stage(LABELING_STAGE, count, first_labeling - setup, setup))
        if settings.CONTROL:
            steps = recipe.count_control_steps(cfg, count)
            stages.append(Stage("control", steps, steps * self.control, setup + scoring))
        steps = recipe.count_student_steps(cfg)
        for number in range(1, settings.ROUNDS + 1):
            name = recipe.get_student_name(cfg, number)
            is_last = number == settings.ROUNDS
            other_seconds = setup + is_last * scoring + (settings.ONLINE or not is_last) * labeling
            stages.append(Stage(name, steps, steps * self.student, other_seconds))
        return stages


def measure_timings(
    cfg: Config, labeled: DetectionDataset, unlabeled: ImageSource, seconds: float
) -> StageTimings:
    """Time about `seconds` of each kind of work, on models that are then discarded."""
    cfg = with_overrides(cfg, {"SOLVER.BASE_LR": 1e-9, "SELFTRAIN.GUARD": False})
    start_time = time.perf_counter()
    teacher, detector = build_trainer(cfg, labeled)
    setup_seconds = time.perf_counter() - start_time
    # The unlabeled images are not validated yet, so the labeled ones stand in for them.
    if cfg.SELFTRAIN.ONLINE:
        files = ImageFiles.from_dataset(labeled)
        student, _ = build_trainer(cfg, labeled, recipe.build_online_recipe(cfg, labeled, files))
    else:
        student, _ = build_trainer(cfg, labeled, recipe.build_offline_recipe(cfg, labeled))
    control_cfg = with_overrides(cfg, {"SOLVER.IMS_PER_BATCH": recipe.get_control_batch_size(cfg)})
    control, _ = build_trainer(control_cfg, labeled)
    model = SavedModel.from_detector(detector, cfg, labeled)
    first_pass, evaluation = _time_image(Predictor(model, min_score=0), unlabeled)
    labeling = _time_image(Predictor(model, mixed_precision=True, min_score=0), unlabeled)[1]
    frozen_seconds = max(first_pass - evaluation, 0) if detector.has_frozen_features else 0
    others = [SavedModel.read(run) for run in (*cfg.FUSION.MODELS, cfg.SELFTRAIN.TEACHER) if run]
    for other in others:
        other.copy_runtime_settings(cfg)
        # A ViT that both models have is cached by now, so it is counted once.
        frozen_seconds += _time_image(Predictor(other), unlabeled)[0]
    return StageTimings(
        teacher=time_step(teacher, seconds),
        student=time_step(student, seconds),
        control=time_step(control, seconds),
        labeling=labeling,
        evaluation=evaluation,
        setup=setup_seconds * (1 + 2 * len(others)),
        frozen=frozen_seconds,
    )


def time_step(trainer: Trainer, seconds: float) -> float:
    """The seconds of a step whose frozen features are cached. The weights are spoiled."""

    def run_steps(count: int) -> float:
        # The first step waits for the loader to start, and the last has no next batch to load.
        trainer.steps_done = 0
        trainer.run(count + 2)
        times = [value for value, _step in trainer.storage.history("time").values()[1:-1]]
        return float(np.mean(comm.all_gather_objects(np.mean(times))))

    estimate = run_steps(2)
    if any(getattr(x, "has_frozen_features", False) for x in trainer.module.modules()):
        run_steps(_CACHED_STEP_COUNT)
        return run_steps(_CACHED_STEP_COUNT)
    return run_steps(round(seconds / estimate)) if seconds > 3 * estimate else estimate


def _time_image(predictor: Predictor, images: ImageSource) -> tuple[float, float]:
    """The seconds for an image that is new, and for one whose frozen features are cached."""
    if predictor.cfg.INPUT.TILE_SCALE:
        seconds = estimate_tiled_latency(predictor, images.get_path(0)) / comm.get_world_size()
        return seconds, seconds
    files = [(index, images.get_path(index * len(images) // 4)) for index in range(4)]
    times = [time.perf_counter()]
    for _ in range(2):
        list(predictor.detect_files(files, len(files)))
        times.append(time.perf_counter())
    first, second = np.diff(times) / len(files) / comm.get_world_size()
    return float(first), float(second)
