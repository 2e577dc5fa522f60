import re
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

import selftrain_det
from selftrain_det import UserError
from selftrain_det.config import read_config
from selftrain_det.engine.supervised import Supervised
from selftrain_det.modeling.derived_config import complete_config
from selftrain_det.planning import schedule, timing
from selftrain_det.planning.budget import Budget, parse_budget
from selftrain_det.selftraining.ema_teacher import OnlineStudent
from selftrain_det.selftraining.recipe import count_control_steps, get_control_batch_size
from support import (
    TINY_OVERRIDES,
)


def test_timing_includes_online_teacher(shapes_directory, monkeypatch):
    timed_methods = []
    monkeypatch.setattr(
        timing,
        "time_step",
        lambda trainer, _: trainer.run(1) or timed_methods.append(trainer.module),
    )
    data = selftrain_det.check(
        shapes_directory / "labeled.json", unlabeled=shapes_directory / "pool"
    )
    cfg = read_config("base/fit", TINY_OVERRIDES | {"SELFTRAIN": {"ONLINE": True, "ROUNDS": 1}})
    timing.measure_timings(complete_config(cfg, data.labeled), data.labeled, data.unlabeled, 0)
    assert [type(method) for method in timed_methods] == [Supervised, OnlineStudent, Supervised]


@pytest.mark.parametrize("pseudo_ratio, batch_size", [(0.5, 12), (2, 24), (3, 16), (7, 16)])
def test_control_cost_matches_student_plus_labeling(pseudo_ratio, batch_size):
    sizes = {"SIZE": 96, "WORK_SIZE": 480, "MAX_SIZE_TEST": 480}
    cfg = read_config("base/fit", {"INPUT": sizes, "SELFTRAIN.PSEUDO_RATIO": pseudo_ratio})
    training_cost = 3 * cfg.SELFTRAIN.MAX_ITER * 8 * (1 + pseudo_ratio) * 96**2
    labeling_cost = 2 * 4 * 100 * 480**2  # Rounds, views and images.
    assert get_control_batch_size(cfg) == batch_size
    assert (
        1
        <= 3 * count_control_steps(cfg, 100) * batch_size * 96**2 / (training_cost + labeling_cost)
        < 1.01
    )


TIMINGS = timing.StageTimings(0.1, 0.2, 0.1, 0.01, 0.05, 1)
SIZES = {"INPUT": {"SIZE": 96, "WORK_SIZE": 96, "MAX_SIZE_TEST": 96}}


def plan(seconds, labeled_count=12, recipe="base/fit", timings=TIMINGS, pool_size=16, **options):
    data = SimpleNamespace(labeled=range(labeled_count), validation=None)
    budget = Budget(seconds, time.monotonic())
    cfg = read_config(recipe, SIZES)
    return schedule.plan_schedule(cfg, (), data, pool_size, timings, budget, **options)


def test_schedule_fills_budget():
    planned = plan(600, reserved_seconds=100)
    assert 499 < planned.seconds <= 500 and not planned.notes
    steps = planned.overrides
    assert 480 < 0.1 * steps["SOLVER.MAX_ITER"] + 0.4 * steps["SELFTRAIN.MAX_ITER"] + 8 < 500
    names = [stage.name for stage in planned.stages]
    assert names == ["teacher", "labeling", "control", "student_1", "student"]


def test_short_budget_goes_to_labels_and_names_a_sufficient_one():
    planned = plan(80)
    assert planned.overrides["SELFTRAIN.ROUNDS"] == 0 and planned.overrides["SOLVER.MAX_ITER"] > 750
    assert 79 < planned.seconds <= 80
    planned = plan(parse_budget(re.search(r"--budget (\w+)", planned.notes[0])[1]))
    assert planned.overrides["SELFTRAIN.ROUNDS"] == 2 and not planned.notes


@pytest.mark.parametrize(
    "seconds, labeled_count, trained_steps, expected",
    [(170, 12, 0, 1000), (150, 12, 300, 700), (1400, 8000, 0, 12000)],
)
def test_teacher_gets_its_steps_first(seconds, labeled_count, trained_steps, expected):
    steps = plan(seconds, labeled_count, trained_steps=trained_steps).overrides
    assert steps["SOLVER.MAX_ITER"] == expected
    assert 100 <= steps["SELFTRAIN.MAX_ITER"] < expected * 1200 / 4500


def test_frozen_features_limit_the_pool():
    timings = replace(TIMINGS, frozen=2)
    planned = plan(1000, recipe="base/fit_frozen", timings=timings, pool_size=10_000)
    assert 200 < planned.overrides["DATASETS.UNLABELED_LIMIT"] < 250
    assert 995 < planned.seconds <= 1000


@pytest.mark.parametrize(
    "unlabeled_count, user_overrides, zoom, limit",
    [
        (100, {}, True, 140),
        (200, {}, False, 288),
        (100, {"SELFTRAIN.ZOOM": False}, False, 288),
        (200, {"SELFTRAIN.ZOOM": True}, True, 140),
        (200, {"SELFTRAIN.MAX_ITER": 2400}, True, 279),
        (9000, {"DATASETS.UNLABELED_LIMIT": 100}, True, 100),
    ],
)
def test_zoom_tta_requires_spare_labeling_budget(unlabeled_count, user_overrides, zoom, limit):
    """Half of a round (600 steps of 32 crops) costs as much as 288 images in four TTA views."""
    sizes = {"SIZE": 96, "WORK_SIZE": 480, "MAX_SIZE_TEST": 480}
    planned = schedule._derive_schedule(
        read_config("base/fit", {"INPUT": sizes} | user_overrides),
        user_overrides,
        4500,
        unlabeled_count,
    )
    assert (planned["SELFTRAIN.ZOOM"], planned["DATASETS.UNLABELED_LIMIT"]) == (zoom, limit)


@pytest.mark.parametrize("text", ["90m", "1h30m", "1.5 h", "5400s", " 90 Minutes", 5400])
def test_budget_syntaxes(text):
    assert parse_budget(text) == 5400


@pytest.mark.parametrize("text", ["30", "0m", "-5m", "30ms", "soon", ""])
def test_invalid_budgets_are_rejected(text):
    with pytest.raises(UserError, match="with its unit"):
        parse_budget(text)
