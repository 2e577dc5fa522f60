from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from selftrain_det.selftraining import stage_schedule
from selftrain_det.selftraining.stage_schedule import Stage, StageSchedule, write_schedule

# Seconds for the steps and for the rest, in the proportions of a 30-minute run.
STAGES = {
    "teacher": (300, 100),
    "labeling": (190, 10),
    "control": (480, 60),
    "student_1": (220, 140),
    "student": (220, 80),
}


@pytest.fixture(scope="module")
def clock():
    with pytest.MonkeyPatch.context() as patch:
        clock = SimpleNamespace(now=0.0)
        patch.setattr(stage_schedule, "time", SimpleNamespace(monotonic=lambda: clock.now))
        yield clock


def simulate(directory, clock, slowdown, load_start=0):
    """Each stage's steps, of 1,000 planned, with a `slowdown` from `load_start` on."""
    clock.now = 0.0
    write_schedule(directory, [Stage(name, 1000, *x) for name, x in STAGES.items()], 1800)
    schedule, steps = StageSchedule(directory), {}
    for name, (scalable_seconds, other_seconds) in STAGES.items():
        steps[name] = schedule.decide_steps(name, 1000)
        work = scalable_seconds * steps[name] / 1000 + other_seconds
        unloaded = min(max(load_start - clock.now, 0), work)
        clock.now += unloaded + slowdown * (work - unloaded)
    return steps


@given(slowdown=st.floats(0.85, 2), load_start=st.floats(0, 1800))
def test_budget_is_kept_and_student_never_outgrows_control(
    tmp_path_factory, clock, slowdown, load_start
):
    steps = simulate(tmp_path_factory.mktemp("run"), clock, slowdown, load_start)
    assert clock.now == pytest.approx(1800, rel=0.15)
    assert max(steps["student_1"], steps["student"]) <= steps["control"]


def test_resumed_run_repeats_its_decisions(tmp_path, clock):
    steps = simulate(tmp_path, clock, 1.5)
    assert steps["control"] < 700
    resumed = StageSchedule(tmp_path)
    assert resumed.decide_image_count(steps["labeling"]) == steps["labeling"] < 1000
    assert {name: resumed.decide_steps(name, 1000) for name in STAGES} == steps


def test_without_a_schedule_the_config_decides(tmp_path):
    assert StageSchedule(tmp_path).decide_steps("student", 123) == 123
