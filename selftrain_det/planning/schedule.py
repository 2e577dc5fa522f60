"""Steps, the number of unlabeled images and TTA views, from the labels and the time budget."""

import math
from bisect import bisect_right
from collections.abc import Container
from dataclasses import dataclass, replace

from selftrain_det.config import Config, with_overrides
from selftrain_det.data.validation import ValidatedData
from selftrain_det.engine.runtime import get_feature_cache_size
from selftrain_det.planning.budget import Budget
from selftrain_det.planning.timing import StageTimings
from selftrain_det.selftraining.recipe import compute_labeling_cost, compute_step_cost
from selftrain_det.selftraining.stage_schedule import Stage

# A fine-tuned teacher with fewer steps has not converged, and its student loses to the control.
MIN_TEACHER_STEPS = 1000
# For large labeled sets: the length of Detectron2's 1x schedule.
_MIN_TEACHER_EPOCHS = 12
_MIN_STEPS, _MIN_STUDENT_STEPS, _MIN_UNLABELED_COUNT = 10, 100, 32
# Of the time that remains after scoring the teacher, for the frozen features of unlabeled images.
_FROZEN_LABELING_FRACTION = 0.45
# DINOv2-S's cached tokens. Unlabeled images may fill half of the cache.
_CACHED_BYTES_PER_PIXEL = 6
# Relative to the student's FLOPs. More than this is better spent on training.
_MAX_LABELING_FRACTION = 0.5
SCHEDULE_KEYS = (
    "SOLVER.MAX_ITER",
    "SELFTRAIN.MAX_ITER",
    "SELFTRAIN.ZOOM",
    "DATASETS.UNLABELED_LIMIT",
    "SELFTRAIN.ROUNDS",
)


@dataclass(frozen=True)
class Schedule:
    overrides: dict[str, int]
    """The values of SCHEDULE_KEYS."""
    stages: list[Stage]
    notes: list[str]

    @property
    def seconds(self) -> float:
        return sum(stage.scalable_seconds + stage.other_seconds for stage in self.stages)


def plan_schedule(
    cfg: Config,
    user_keys: Container[str],
    data: ValidatedData,
    unlabeled_count: int,
    timings: StageTimings,
    budget: Budget,
    trained_steps: int = 0,
    reserved_seconds: float = 0,
) -> Schedule:
    """Fill the rest of `budget`, less `reserved_seconds`. The teacher gets what it needs first.

    The lengths in `cfg` are those for ten labeled images. `user_keys` keep their values. The
    teacher's initial weights have had `trained_steps`.
    """
    settings, validation_count = cfg.SELFTRAIN, len(data.validation or ())
    spent_seconds = budget.get_elapsed_seconds() + reserved_seconds
    available_seconds = budget.seconds - spent_seconds
    is_student_requested = settings.TEACHER or settings.LABELS or "SELFTRAIN.MAX_ITER" in user_keys
    min_teacher_steps = 0
    if not (is_student_requested or cfg.INPUT.VIEWS_PER_IMAGE or cfg.FUSION.WEIGHTS[:1] == (0,)):
        epoch_steps = len(data.labeled) / cfg.SOLVER.IMS_PER_BATCH
        converged_steps = max(MIN_TEACHER_STEPS, math.ceil(_MIN_TEACHER_EPOCHS * epoch_steps))
        min_teacher_steps = converged_steps - trained_steps
    max_unlabeled_count = None
    if timings.frozen:
        seconds = _FROZEN_LABELING_FRACTION * (
            available_seconds - validation_count * timings.frozen
        )
        max_unlabeled_count = max(_MIN_UNLABELED_COUNT, round(seconds / timings.frozen))

    def build_schedule(cfg: Config, steps: int) -> Schedule:
        overrides = _derive_schedule(cfg, user_keys, steps, unlabeled_count, max_unlabeled_count)
        if cfg.SELFTRAIN.ROUNDS:
            overrides["SOLVER.MAX_ITER"] = max(steps, min_teacher_steps)
        planned = with_overrides(cfg, overrides)
        return Schedule(
            overrides, timings.estimate_stages(planned, unlabeled_count, validation_count), []
        )

    def fill_budget(cfg: Config) -> Schedule:
        max_steps = cfg.SOLVER.MAX_ITER * math.sqrt(max(len(data.labeled) / 10, 1))
        if budget.requested_seconds:
            max_steps = budget.seconds / timings.teacher
        choices = range(_MIN_STEPS, 1 + round(max_steps))
        count = bisect_right(
            choices, available_seconds, key=lambda n: build_schedule(cfg, n).seconds
        )
        return build_schedule(cfg, choices[count - 1] if count else _MIN_STEPS)

    schedule = fill_budget(cfg)
    is_student_short = schedule.overrides["SELFTRAIN.MAX_ITER"] < _MIN_STUDENT_STEPS
    if not settings.ROUNDS or is_student_requested or not is_student_short:
        return schedule
    steps = math.ceil(
        _MIN_STUDENT_STEPS * cfg.SOLVER.MAX_ITER / (settings.MAX_ITER or cfg.SOLVER.MAX_ITER)
    )
    # The margin allows for the next measurement of the timings, and for a longer teacher search.
    minutes = math.ceil(1.5 * (spent_seconds + build_schedule(cfg, steps).seconds) / 60)
    note = (
        f"After the teacher, the time would give a student under {_MIN_STUDENT_STEPS} steps, so "
        "all of it goes to the labeled images. To use the unlabeled images on this machine, give "
        f"--budget {minutes}m or more, with another output directory."
    )
    return replace(fill_budget(with_overrides(cfg, {"SELFTRAIN.ROUNDS": 0})), notes=[note])


def _derive_schedule(
    cfg: Config,
    user_keys: Container[str],
    teacher_steps: int,
    unlabeled_count: int,
    max_unlabeled_count: int | None = None,
) -> dict[str, int]:
    settings, limit = cfg.SELFTRAIN, cfg.DATASETS.UNLABELED_LIMIT
    student_steps = settings.MAX_ITER
    if "SELFTRAIN.MAX_ITER" not in user_keys:
        student_steps = math.ceil(teacher_steps * student_steps / cfg.SOLVER.MAX_ITER)

    def count_affordable_images(zoom: bool) -> int:
        round_cost = (
            (student_steps or teacher_steps) * compute_step_cost(cfg) / max(settings.ROUNDS, 1)
        )
        image_cost = compute_labeling_cost(with_overrides(cfg, {"SELFTRAIN.ZOOM": zoom}))
        return round(_MAX_LABELING_FRACTION * round_cost / image_cost)

    # More images come before more views, so only a small pool gets the zoomed ones.
    can_zoom = min(unlabeled_count, limit or unlabeled_count) <= count_affordable_images(zoom=True)
    can_zoom &= not settings.WHOLE_IMAGES
    zoom = settings.ZOOM if "SELFTRAIN.ZOOM" in user_keys else can_zoom and not settings.ONLINE
    if "DATASETS.UNLABELED_LIMIT" not in user_keys:
        min_count = math.ceil(_MIN_UNLABELED_COUNT / (1 + cfg.INPUT.TILE_COUNT))
        limit = max(min_count, count_affordable_images(zoom))
        if settings.WHOLE_IMAGES:
            image_bytes = _CACHED_BYTES_PER_PIXEL * cfg.INPUT.MAX_SIZE_TEST**2
            limit = min(limit, get_feature_cache_size() // 2 // image_bytes)
        limit = min(limit, max_unlabeled_count or limit)
    values = teacher_steps, student_steps, zoom, limit, settings.ROUNDS
    return dict(zip(SCHEDULE_KEYS, values, strict=True))
