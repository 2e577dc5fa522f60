"""The photometric distortions of Unbiased Teacher's strong view. They move no box."""

import math

import cv2
import numpy as np

from selftrain_det.data.transforms import color
from selftrain_det.data.transforms.views import MILD_JITTER, jitter_colors

# The longer edge of the images for which the blur is defined.
_REFERENCE_SIZE = 1333
# Each erasure's probability, range of area fractions, and range of aspect ratios.
_ERASURES = (
    (0.7, (0.05, 0.2), (0.3, 3.3)),
    (0.5, (0.02, 0.2), (0.1, 6)),
    (0.3, (0.02, 0.2), (0.05, 8)),
)


def distort_colors(image: np.ndarray, work_size: int, rng: np.random.Generator) -> np.ndarray:
    """MoCo v2's color jitter, grayscale and blur. `work_size` is the uncropped longer edge."""
    if rng.random() < 0.8:
        image = jitter_colors(image, MILD_JITTER, rng)
    if rng.random() < 0.2:
        image = color.convert_to_grayscale(image)
    if rng.random() < 0.5:
        image = cv2.GaussianBlur(image, (0, 0), rng.uniform(0.1, 2) * work_size / _REFERENCE_SIZE)
    return image


def erase_rectangles(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Fill up to three random rectangles with noise."""
    image, size = image.copy(), np.array(image.shape[:2])
    for probability, areas, ratios in _ERASURES:
        if rng.random() < probability:
            area, ratio = rng.uniform(*areas) * size.prod(), math.exp(rng.uniform(*np.log(ratios)))
            height, width = np.sqrt([area * ratio, area / ratio]).astype(int).clip(1, size)
            top, left = rng.integers(size - (height, width) + 1)
            noise = rng.integers(256, size=(height, width, 3), dtype=np.uint8)
            image[top : top + height, left : left + width] = noise
    return image
