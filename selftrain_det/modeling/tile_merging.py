"""Merges the detections in an image's tiles with those in the whole image."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from selftrain_det.layers.box_overlap import compute_areas, compute_intersections
from selftrain_det.layers.nms import apply_nms
from selftrain_det.modeling.box_fusion import SAME_OBJECT_IOU
from selftrain_det.structures.dataset import Detections
from selftrain_det.structures.padded_detections import PaddedDetections

# A box this close to a tile's edge, as a fraction of the overlap, may continue in the next tile.
_EDGE_MARGIN = 0.01
# A part of an object ranks below a box that shows a whole one.
_PART_SCORE_FACTOR = 0.5
_PARTS_PER_PASS = 64


def merge_tiles(
    tiles: np.ndarray, results: Sequence[Detections], whole: Detections, overlap: float
) -> Detections:
    """`results` are in the pixels of the T x 4 `tiles`, which overlap by `overlap` or more."""
    margin, limits = _EDGE_MARGIN * overlap, np.tile(whole.size, 2)
    is_large = (whole.boxes[:, 2:] - whole.boxes[:, :2]).max(axis=1) > overlap / 2
    complete, parts = [whole.select(is_large)], []
    for tile, result in zip(tiles, results, strict=True):
        boxes = result.resize(tuple(tile[2:] - tile[:2])).boxes
        shifted = replace(result, boxes=boxes + np.tile(tile[:2], 2))
        is_inner_edge = (tile > margin) & (tile < limits - margin)
        is_cut = is_inner_edge & (np.abs(shifted.boxes - tile) < margin)
        # The next tile shows all of a box that is shorter than the overlap.
        is_short = np.tile(shifted.boxes[:, 2:] - shifted.boxes[:, :2] < overlap - 2 * margin, 2)
        complete.append(shifted.select(~is_cut.any(axis=1)))
        parts.append(shifted.select(is_cut.any(axis=1) & ~(is_cut & is_short).any(axis=1)))
    kept, cut = _suppress_duplicates(complete), _suppress_duplicates(parts)
    cut = _drop_covered(replace(cut, scores=_PART_SCORE_FACTOR * cut.scores), kept)
    return PaddedDetections.concatenate([kept, cut]).keep_top().copy_to_host([whole.size[::-1]])[0]


def _suppress_duplicates(sources: Sequence[Detections]) -> PaddedDetections:
    candidates = PaddedDetections.concatenate(list(map(PaddedDetections.from_arrays, sources)))
    return apply_nms(candidates, SAME_OBJECT_IOU)


def _drop_covered(parts: PaddedDetections, others: PaddedDetections) -> PaddedDetections:
    """Drop each part that lies mostly inside a better box of its class."""
    masks = []
    for rows in torch.arange(parts.scores.shape[1]).split(_PARTS_PER_PASS):
        block = parts.gather(rows[None])
        areas = compute_areas(block.boxes)[..., None]
        is_inside = compute_intersections(block.boxes, others.boxes) > areas / 2
        is_better = others.scores[:, None] >= block.scores[..., None]
        is_same_class = others.classes[:, None] == block.classes[..., None]
        masks.append((is_inside & is_better & is_same_class).any(dim=2))
    return parts.select(~torch.cat(masks, dim=1))
