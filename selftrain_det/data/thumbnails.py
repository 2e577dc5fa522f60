"""Compares thumbnails, allowing for small shifts, noise and exposure changes."""

from pathlib import Path

import cv2
import numpy as np

from selftrain_det.data.box_layouts import MAX_SHIFT
from selftrain_det.data.duplicates import read_resized

_SIZE = 64
_MARGIN = round(MAX_SHIFT * _SIZE)
# In gray levels, a deviation that noise can explain.
_NOISE_LEVEL = 2
# The minimum correlation, and the maximum median residual relative to the median deviation.
_LIMITS_WITH_BOXES, _LIMITS_WITHOUT_BOXES = (0.6, 0.4), (0.8, 0.2)


def read_thumbnail(path: Path) -> np.ndarray:
    """Return a (64, 64) uint8 grayscale thumbnail, blurred to suppress noise."""
    image = read_resized(path, "L", (_SIZE, _SIZE), _SIZE)
    return cv2.GaussianBlur(np.asarray(image), (0, 0), 1)


def is_same_scene(first: np.ndarray, second: np.ndarray, *, boxes_agree: bool) -> bool:
    """Return whether two thumbnails show the same scene. `boxes_agree` relaxes the limits."""
    min_correlation, max_residual = _LIMITS_WITH_BOXES if boxes_agree else _LIMITS_WITHOUT_BOXES
    first, second = first.astype(np.float32), second.astype(np.float32)
    details = [pixels - cv2.blur(pixels, (13, 13)) for pixels in (first, second)]
    norms = [cv2.norm(detail) for detail in details]
    if max(norms) <= _NOISE_LEVEL * _SIZE:
        # There is no detail to align, and objects may be too small to show.
        return boxes_agree and _has_small_residual(first, second, max_residual)
    padded = np.pad(details[0], _MARGIN)
    _, peak, _, (x, y) = cv2.minMaxLoc(cv2.matchTemplate(padded, details[1], cv2.TM_CCORR))
    if peak <= min_correlation * norms[0] * norms[1]:
        return False
    x, y = x - _MARGIN, y - _MARGIN
    return _has_small_residual(
        _crop_overlap(first, x, y), _crop_overlap(second, -x, -y), max_residual
    )


def _crop_overlap(pixels: np.ndarray, x: int, y: int) -> np.ndarray:
    return pixels[max(y, 0) : _SIZE + min(y, 0), max(x, 0) : _SIZE + min(x, 0)]


def _has_small_residual(first: np.ndarray, second: np.ndarray, max_residual: float) -> bool:
    """Return whether most aligned pixels agree; one bright object can dominate a correlation."""
    first, second = (x[::2, ::2].ravel() - _compute_median(x[::2, ::2]) for x in (first, second))
    first *= (np.abs(second).mean() + 1e-3) / (np.abs(first).mean() + 1e-3)
    tolerance = max(_NOISE_LEVEL, max_residual * _compute_median(np.abs(second)))
    return _compute_median(np.abs(first - second)) <= tolerance


def _compute_median(values: np.ndarray) -> float:
    """Several times faster than `np.median` on small arrays."""
    return float(np.sort(values, axis=None)[values.size // 2])
