"""COCO's greedy matching of detections to ground truth, as arrays.

hotcoco exposes its matches only as Python dictionaries, which take 15 s for 5,000 images.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from selftrain_det.structures.dataset import DetectionDataset, compute_offsets

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_MAX_PAIRS_PER_CHUNK = 2**17


@dataclass(frozen=True)
class Matches:
    """The outcome of D detections at each of the T = 10 IoU thresholds."""

    rows: np.ndarray
    """(D,) box indices into the detections, ordered by image, class and descending score."""
    score_ranks: np.ndarray
    """(D,) dense ranks of the scores; 0 is the highest."""
    true_positive: np.ndarray
    """(T, D) flags."""
    ignored: np.ndarray
    """(T, D) flags for detections that are neither true nor false positives."""


def match_detections(
    ground_truth: DetectionDataset, detections: DetectionDataset, detection_limit: int
) -> Matches:
    """Match as pycocotools does, keeping `detection_limit` detections per image and class."""
    cells = _compute_cells(detections)
    _, score_ranks = np.unique(-detections.confidences, return_inverse=True)
    rows = sort_by_keys(cells, score_ranks)
    rows = rows[_compute_ranks(cells[rows]) < detection_limit]
    cells, boxes = cells[rows], detections.coco_boxes[rows]
    sources, targets, ious = _find_overlaps(ground_truth, cells, boxes)
    is_crowd = ground_truth.ignored[targets]
    # COCO's area range "all" excludes negative areas.
    ignored = np.tile(boxes[:, 2] * boxes[:, 3] < 0, (len(IOU_THRESHOLDS), 1))
    thresholds, pairs = np.nonzero(ious[is_crowd] >= IOU_THRESHOLDS[:, None])
    ignored[thresholds, sources[is_crowd][pairs]] = True
    true_positive = _match_greedily(cells, sources[~is_crowd], targets[~is_crowd], ious[~is_crowd])
    return Matches(rows, score_ranks[rows], true_positive, ignored & ~true_positive)


def sort_by_keys(*keys: np.ndarray) -> np.ndarray:
    """Argsort stably by non-negative integer `keys`, primary first. Faster than `np.lexsort`."""
    shape = [key.max(initial=0) + 1 for key in keys]
    return np.argsort(np.ravel_multi_index(keys, shape), kind="stable")


def _compute_cells(dataset: DetectionDataset) -> np.ndarray:
    """Return a key for each box's (image, class); only boxes with equal keys can match."""
    return dataset.image_indices.astype(np.int64) * len(dataset.classes) + dataset.labels


def _compute_ranks(sorted_keys: np.ndarray) -> np.ndarray:
    """Return each element's index within its run of equal keys."""
    return np.arange(len(sorted_keys)) - np.searchsorted(sorted_keys, sorted_keys)


def _find_overlaps(
    ground_truth: DetectionDataset, cells: np.ndarray, boxes: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the detection index, ground-truth row and IoU of each pair with an IoU of 0.5 or more.

    Args:
        ground_truth: The boxes to match against.
        cells: The detections' (image, class) keys, (D,).
        boxes: The detections as (x, y, width, height), (D, 4).
    """
    target_cells, target_boxes = _compute_cells(ground_truth), ground_truth.coco_boxes
    order = np.argsort(target_cells, kind="stable")
    starts = np.searchsorted(target_cells[order], cells)
    counts = np.searchsorted(target_cells[order], cells, side="right") - starts
    offsets = compute_offsets(counts)
    splits = np.searchsorted(offsets[:-1], range(0, offsets[-1], _MAX_PAIRS_PER_CHUNK))
    chunks = []
    for start, stop in pairwise([0, *splits, len(cells)]):
        sources = np.repeat(np.arange(start, stop), counts[start:stop])
        targets = order[
            starts[sources] + offsets[start] + np.arange(len(sources)) - offsets[sources]
        ]
        ious = compute_ious(boxes[sources], target_boxes[targets], ground_truth.ignored[targets])
        keep = ious >= IOU_THRESHOLDS[0]
        chunks.append((sources[keep], targets[keep], ious[keep]))
    sources, targets, ious = map(np.concatenate, zip(*chunks, strict=True))
    return sources, targets, ious


def compute_ious(boxes: np.ndarray, targets: np.ndarray, is_crowd: np.ndarray) -> np.ndarray:
    """Return the IoU of corresponding rows; for a crowd target, the covered fraction of the box."""
    (x, y, width, height), (target_x, target_y, target_width, target_height) = boxes.T, targets.T
    overlap_x = np.minimum(x + width, target_x + target_width) - np.maximum(x, target_x)
    overlap_y = np.minimum(y + height, target_y + target_height) - np.maximum(y, target_y)
    intersection, area = overlap_x.clip(min=0) * overlap_y.clip(min=0), width * height
    union = np.where(is_crowd, area, area + target_width * target_height - intersection)
    return np.divide(intersection, union, out=np.zeros(len(union)), where=intersection > 0)


def _match_greedily(
    cells: np.ndarray, sources: np.ndarray, targets: np.ndarray, ious: np.ndarray
) -> np.ndarray:
    """Return (T, D) true-positive flags. Round r matches the r-th candidate of every cell."""
    candidates, inverse = np.unique(sources, return_inverse=True)
    rounds = _compute_ranks(cells[candidates])[inverse]
    # A detection's best pair comes last; targets ascend, so the later one wins a tie.
    order = sort_by_keys(rounds, sources, np.unique(ious, return_inverse=True)[1])
    true_positive = np.zeros((len(IOU_THRESHOLDS), len(cells)), bool)
    is_taken = np.zeros((len(IOU_THRESHOLDS), targets.max(initial=0) + 1), bool)
    for start, stop in pairwise(compute_offsets(np.bincount(rounds))):
        pairs = order[start:stop]
        is_eligible = (ious[pairs] >= IOU_THRESHOLDS[:, None]) & ~is_taken[:, targets[pairs]]
        first_pairs = np.flatnonzero(np.diff(sources[pairs], prepend=-1))
        positions = np.where(is_eligible, np.arange(len(pairs)), -1)
        best = np.maximum.reduceat(positions, first_pairs, axis=1)
        thresholds, matched = np.nonzero(best >= 0)[0], pairs[best[best >= 0]]
        true_positive[thresholds, sources[matched]] = is_taken[thresholds, targets[matched]] = True
    return true_positive
