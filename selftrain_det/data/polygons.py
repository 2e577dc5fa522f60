"""Converts masks to polygons, for drawings and for tools that edit them."""

import cv2
import numpy as np

from selftrain_det.structures.masks import Rle, compute_mask_box, decode_mask

# In pixels. It removes the staircase of a slanted edge.
_TOLERANCE = 0.7


def trace_polygon(rle: Rle | None) -> np.ndarray:
    """P x 2 points whose even-odd fill is the mask; none for an empty mask.

    Edges of no width join its parts and holes, since YOLO and Label Studio take one ring.
    """
    left, top, right, bottom = compute_mask_box(rle) if rle else (0, 0, 0, 0)
    if rle is None or right == left:
        return np.zeros((0, 2))
    padded = np.pad(decode_mask(rle)[top:bottom, left:right], 1)
    # Contours pass through pixel centers, so this marks the corners that touch the mask.
    corners = np.ascontiguousarray(
        padded[1:, 1:] | padded[:-1, 1:] | padded[1:, :-1] | padded[:-1, :-1]
    )
    rings = []
    for contour in cv2.findContours(corners, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]:
        simplified = cv2.approxPolyDP(contour, _TOLERANCE, closed=True)
        rings.append((simplified if len(simplified) > 3 else contour)[:, 0])
    if len(rings) > 1:
        return_path = [ring[:1] for ring in rings[-2:0:-1]]
        rings = [np.vstack([ring, ring[:1]]) for ring in rings] + return_path
    return np.vstack(rings) + (float(left), float(top))
