"""Large images as overlapping tiles, at the scale INPUT.TILE_SCALE."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image

from selftrain_det.data.images import DecodedImage

TILE_OVERLAP = 0.2
"""The minimum, as a fraction of the tile size. A smaller object is whole in some tile."""


def list_tiles(size: Sequence[int], tile_size: int, scale: float) -> np.ndarray:
    """T x 4 corners in the pixels of an image of this (width, height). Scaled, they are whole."""

    def split_axis(length: int) -> list[tuple[float, float]]:
        scaled = max(1, round(length * scale))
        extent = min(tile_size, scaled)
        count = 1 + math.ceil((scaled - extent) / ((1 - TILE_OVERLAP) * tile_size))
        starts = np.linspace(0, scaled - extent, count).round()
        return [(x / scaled * length, (x + extent) / scaled * length) for x in starts]

    columns, rows = map(split_axis, size)
    return np.array([(x0, y0, x1, y1) for y0, y1 in rows for x0, x1 in columns])


def render_region(decoded: DecodedImage, region: np.ndarray, scale: float) -> np.ndarray:
    """The H x W x 3 pixels of four corners in the full image's frame, resized by `scale`."""
    width, height = (max(1, round(x * scale)) for x in region[2:] - region[:2])
    limits = np.tile(decoded.image.size, 2)
    left, top, right, bottom = np.minimum(region * limits / np.tile(decoded.size, 2), limits)
    box = left, top, right, bottom
    return np.array(decoded.image.resize((width, height), Image.Resampling.BILINEAR, box, 3))
