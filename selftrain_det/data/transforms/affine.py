"""Affine matrices, and their effect on boxes."""

import numpy as np

from selftrain_det.structures.dataset import list_corners


def build_affine_matrix(
    xx: float = 1, xy: float = 0, x0: float = 0, yx: float = 0, yy: float = 1, y0: float = 0
) -> np.ndarray:
    """Build the 3x3 matrix of x' = xx·x + xy·y + x0, y' = yx·x + yy·y + y0.

    Pixel i spans the coordinates [i, i + 1].
    """
    return np.array([[xx, xy, x0], [yx, yy, y0], [0, 0, 1]], np.float64)


def convert_to_pixel_centers(matrix: np.ndarray) -> np.ndarray:
    """The 2x3 matrix of the same transform for OpenCV, where pixel i is centered on i."""
    converted = matrix[:2].copy()
    converted[:, 2] += (matrix[:2, :2].sum(axis=1) - 1) / 2
    return converted


def transform_boxes(boxes: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Return the axis-aligned (N, 4) boxes that enclose the transformed corners of `boxes`."""
    corners = list_corners(boxes) @ matrix[:2, :2].T + matrix[:2, 2]
    return np.concatenate([corners.min(axis=1), corners.max(axis=1)], axis=1)


def clip_boxes(boxes: np.ndarray, size: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """Clip (N, 4) `boxes` to (width, height); also return the remaining fraction of each area."""
    clipped = np.minimum(np.maximum(boxes, 0), size * 2)
    area, clipped_area = ((b[:, 2] - b[:, 0]) * (b[:, 3] - b[:, 1]) for b in (boxes, clipped))
    return clipped, clipped_area / np.maximum(area, 1e-12)
