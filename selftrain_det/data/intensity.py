"""Maps deep images (16-bit, 32-bit and floating-point) to 8 bits."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

type IntensityRange = tuple[float, float] | tuple[Literal["dtype"]] | tuple[()]
"""A value of INPUT.INTENSITY_RANGE. If it is empty, each image uses its own range."""

# Rasters mark missing data with values such as -9999, -32768 or -3.4e38.
_MAX_NODATA_VALUE = -9999
# One range for all images must leave a typical image this fraction of the gray levels.
_MIN_SHARED_SPAN = 1 / 8


def scale_to_uint8(pixels: np.ndarray, intensity_range: IntensityRange) -> np.ndarray:
    """Map the range linearly to 0 to 255, and clip. `pixels` is H x W or H x W x C."""
    low, high = 0.0, 1.0 if pixels.dtype.kind == "f" else 65535.0
    if len(intensity_range) == 2:
        low, high = intensity_range
    elif not intensity_range:
        measured_low, measured_high = measure_range(pixels)
        # An image that uses most of its type's range is shown as a viewer shows it.
        if not (
            low <= measured_low
            and measured_high <= high
            and measured_high - measured_low >= high / 2
        ):
            low, high = (
                (measured_low, measured_high) if measured_high > measured_low else (low, high)
            )
    with np.errstate(over="ignore", invalid="ignore"):
        levels = (pixels.astype(np.float32) - np.float32(low)) * np.float32(255 / (high - low))
        return np.fmin(np.fmax(levels.round(), 0), 255).astype(np.uint8)


def measure_range(pixels: np.ndarray) -> tuple[float, float]:
    """The lowest and highest value, without missing data and isolated dead or hot pixels."""
    import cv2  # The data check of 8-bit images does not need it.

    with np.errstate(over="ignore"):
        values = np.nan_to_num(
            pixels.astype(np.float32), nan=-np.inf, neginf=-np.inf, posinf=np.inf
        )
    filtered = cv2.medianBlur(np.ascontiguousarray(values), 3)
    for candidates in (filtered, values):
        candidates = candidates[np.isfinite(candidates) & (candidates > _MAX_NODATA_VALUE)]
        if pixels.dtype.kind == "u":
            # A minority at an end of the type's range is a border or saturation.
            inner = candidates[(candidates > 0) & (candidates < np.iinfo(pixels.dtype).max)]
            if inner.size > candidates.size / 2 and inner.max() > inner.min():
                candidates = inner
        if candidates.size and (low := candidates.min()) < (high := candidates.max()):
            return float(low), float(high)
    return 0.0, 0.0


def combine_ranges(ranges: Sequence[tuple[float, float]]) -> IntensityRange:
    """One range for images with these ranges; empty if their offsets or units differ too much."""
    if not (ranges := [(low, high) for low, high in ranges if high > low]):
        return ()
    lows, highs = np.transpose(ranges)
    low, high = np.quantile(lows, 0.02, method="lower"), np.quantile(highs, 0.98, method="higher")
    if np.quantile(highs - lows, 0.75) < _MIN_SHARED_SPAN * (high - low):
        return ()
    return float(low), float(high)
