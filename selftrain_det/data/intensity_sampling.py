"""Derives INPUT.INTENSITY_RANGE from a run's images."""

import math
from collections.abc import Sized
from pathlib import Path
from typing import Protocol

from selftrain_det.data.images import read_deep_pixels
from selftrain_det.data.intensity import IntensityRange, combine_ranges, measure_range
from selftrain_det.utils.parallel import count_usable_cores, map_with_prefetch

_MAX_SAMPLE_SIZE = 200


class ImageSource(Sized, Protocol):
    def get_path(self, index: int, /) -> Path: ...


def derive_intensity_range(*sources: ImageSource) -> IntensityRange:
    """The range of the deep images in an evenly spaced sample of each source; empty if none."""

    def measure_file(path: Path) -> tuple[float, float]:
        pixels = read_deep_pixels(path)
        return (0, 0) if pixels is None else measure_range(pixels)

    paths = [
        source.get_path(index)
        for source in sources
        for index in range(0, len(source), math.ceil(len(source) / _MAX_SAMPLE_SIZE) or 1)
    ]
    return combine_ranges(list(map_with_prefetch(measure_file, paths, count_usable_cores(), 8)))
