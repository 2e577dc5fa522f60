import numpy as np
import pytest

from selftrain_det.config import read_config
from selftrain_det.evaluation.training_noise import estimate_training_noise, widen_interval
from selftrain_det.selftraining.verdict import estimate_student_noise


@pytest.mark.parametrize(("standard_error", "noise"), [(1, 0.3), (1, 1), (0.5, 3)])
def test_widened_interval_covers_sampling_and_training_noise(standard_error, noise):
    rng, margin = np.random.default_rng(0), 1.96 * standard_error
    gains = rng.normal(0, standard_error, 5000) + rng.normal(0, noise, 5000)
    intervals = np.array([widen_interval(x, (x - margin, x + margin), noise) for x in gains])
    assert ((intervals[:, 0] > 0) | (intervals[:, 1] < 0)).mean() == pytest.approx(0.05, abs=0.01)


def test_noise_falls_with_training_only_while_there_are_enough_images():
    few, many = (
        [estimate_training_noise(10**power, count, True) for power in (3, 5, 7)]
        for count in (10, 100_000)
    )
    assert few[0] > few[1] == few[2] > many[1] > many[2] > 0


def test_student_noise_counts_the_teacher_that_it_starts_from():
    def estimate_noise(overrides):
        return estimate_student_noise(read_config("demo", overrides), 30)

    assert estimate_noise({}) == estimate_training_noise((400 + 600) * 8, 30, False)
    assert estimate_noise({"SELFTRAIN.START": "init"}) == estimate_training_noise(4800, 30, False)
    assert estimate_noise({"SELFTRAIN.TEACHER": "run"}) == estimate_training_noise(4800, 30, True)
