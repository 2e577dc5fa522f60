"""The variation of AP between trainings that differ only in their seed.

`benchmarks/quality/seed_noise.py` measures it, and docs/results.md has the calibration.
"""

import math
from statistics import NormalDist

# The largest standard deviation measured from pre-trained weights, and its number of samples.
_REFERENCE_NOISE, _REFERENCE_SAMPLE_COUNT = 2.0, 4000
_RANDOM_INIT_FACTOR = 1.5
# Longer training on the same few images is not assumed to reduce the noise further.
_MAX_SAMPLES_PER_IMAGE = 4000
# About the difference between repeated full trainings on COCO.
_MIN_NOISE = 0.3


def estimate_training_noise(sample_count: int, image_count: int, is_pretrained: bool) -> float:
    """The standard deviation of the AP difference between two seeds, in AP points.

    Each model was trained on `sample_count` samples (steps x batch size) of `image_count` images.
    """
    sample_count = max(1, min(sample_count, _MAX_SAMPLES_PER_IMAGE * image_count))
    noise = _REFERENCE_NOISE * math.cbrt(_REFERENCE_SAMPLE_COUNT / sample_count)
    return max(_MIN_NOISE, noise if is_pretrained else noise * _RANDOM_INIT_FACTOR)


def widen_interval(gain: float, interval: tuple[float, float], noise: float) -> tuple[float, float]:
    """Add independent noise with a standard deviation of `noise` to the 95% interval of `gain`."""
    margin = NormalDist(0, noise).inv_cdf(0.975)
    low, high = (math.hypot(bound - gain, margin) for bound in interval)
    return max(gain - low, -100.0), min(gain + high, 100.0)
