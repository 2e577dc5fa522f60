"""Masks as small squares that span their boxes, so that no warp handles an image for each."""

from collections.abc import Sequence

import cv2
import numpy as np

from selftrain_det.data.transforms.affine import build_affine_matrix, convert_to_pixel_centers
from selftrain_det.structures.masks import Rle, decode_mask

PATCH_SIZE = 96
"""Over three times a mask head's output, since a proposal or a crop may show only part of a box."""
_STEPS = (np.arange(PATCH_SIZE) + 0.5) / PATCH_SIZE


def crop_patches(masks: Sequence[Rle | None], boxes: np.ndarray) -> np.ndarray:
    """N x S x S values from 0 to 255, for boxes in the masks' pixels. No mask gives zeros."""
    patches = np.zeros((len(boxes), PATCH_SIZE, PATCH_SIZE), np.uint8)
    for patch, rle, box in zip(patches, masks, boxes, strict=True):
        if rle is not None and (box[2:] > box[:2]).all():
            (left, top), (right, bottom) = box[:2].astype(int), box[2:].astype(int) + 1
            if (region := decode_mask(rle)[top:bottom, left:right]).size:
                matrix = _build_patch_matrix(box - (left, top, left, top))
                patch[:] = _sample(np.ascontiguousarray(region * 255), matrix, cv2.BORDER_REPLICATE)
    return patches


def warp_patches(
    patches: np.ndarray, boxes: np.ndarray, matrix: np.ndarray, new_boxes: np.ndarray
) -> np.ndarray:
    """The patches over `new_boxes`, after `matrix` has moved the image that has `boxes`."""
    warped, inverse = np.zeros_like(patches), np.linalg.inv(matrix)
    has_area = ((boxes[:, 2:] > boxes[:, :2]) & (new_boxes[:, 2:] > new_boxes[:, :2])).all(axis=1)
    for row in np.flatnonzero(has_area):
        to_source = np.linalg.inv(_build_patch_matrix(boxes[row])) @ inverse
        warped[row] = _sample(patches[row], to_source @ _build_patch_matrix(new_boxes[row]))
    return warped


def shift_region(
    patches: np.ndarray, boxes: np.ndarray, region: np.ndarray, shift: int
) -> np.ndarray:
    """The patches after the pixels within the box `region` have moved up by `shift`."""
    shifted, (left, top, right, bottom) = np.empty_like(patches), region
    for patch, result, box in zip(patches, shifted, boxes, strict=True):
        xs, ys = box[:2, None] + (box[2:] - box[:2])[:, None] * _STEPS
        sources = (ys + shift - box[1]) * PATCH_SIZE // max(box[3] - box[1], 1e-6)
        has_source = (top <= ys + shift) & (ys + shift < bottom)
        has_source &= (sources >= 0) & (sources < PATCH_SIZE)
        moved = patch[sources.clip(0, PATCH_SIZE - 1).astype(int)] * has_source[:, None]
        is_inside = np.outer((top <= ys) & (ys < bottom), (left <= xs) & (xs < right))
        result[:] = np.where(is_inside, moved, patch)
    return shifted


def _build_patch_matrix(box: np.ndarray) -> np.ndarray:
    """From a patch's coordinates to the image's."""
    width, height = (box[2:] - box[:2]) / PATCH_SIZE
    return build_affine_matrix(xx=width, x0=box[0], yy=height, y0=box[1])


def _sample(
    source: np.ndarray, matrix: np.ndarray, border: int = cv2.BORDER_CONSTANT
) -> np.ndarray:
    """`matrix` maps the result's coordinates to those of `source`."""
    centers, flags = convert_to_pixel_centers(matrix), cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(source, centers, (PATCH_SIZE, PATCH_SIZE), flags=flags, borderMode=border)
