"""The score threshold that a detector is used at, and the errors that it makes there."""

from dataclasses import dataclass

import numpy as np

from selftrain_det.evaluation.matching import compute_ious, match_detections
from selftrain_det.structures.dataset import DetectionDataset
from selftrain_det.structures.results import OperatingPoint

_THRESHOLDS = np.arange(5, 96) / 100
# Thresholds within this fraction of the best F1 are equally good, and their median is the safest.
_F1_TOLERANCE = 0.01
_MIN_IOU = 0.5
UNMATCHED = -1


def select_threshold(ground_truth: DetectionDataset, detections: DetectionDataset) -> float:
    """The score with the best F1 at 0.5 IoU, over all boxes."""
    correct, counts, box_count = _count_detections(ground_truth, detections, _THRESHOLDS)
    f1_scores = 2 * correct / (counts + box_count)
    best = _THRESHOLDS[f1_scores >= (1 - _F1_TOLERANCE) * f1_scores.max()]
    return float(best[len(best) // 2])


def measure_operating_point(
    ground_truth: DetectionDataset, detections: DetectionDataset, threshold: float
) -> OperatingPoint:
    thresholds = np.array([threshold])
    (correct,), (count,), box_count = _count_detections(ground_truth, detections, thresholds)
    precision = float(100 * correct / count) if count else None
    return {
        "threshold": threshold,
        "precision": precision,
        "recall": float(100 * correct / box_count),
    }


def _count_detections(
    ground_truth: DetectionDataset, detections: DetectionDataset, thresholds: np.ndarray
) -> tuple[np.ndarray, np.ndarray, int]:
    """The correct and all detections from each threshold up, and the number of objects."""
    matches = match_detections(ground_truth, detections, ground_truth.compute_detection_limit())
    scores = detections.confidences[matches.rows]
    subsets = (np.sort(scores[mask]) for mask in (matches.true_positive[0], ~matches.ignored[0]))
    correct, counts = (len(x) - np.searchsorted(x, thresholds) for x in subsets)
    return correct, counts, int(ground_truth.count_boxes_by_class().sum())


@dataclass(frozen=True)
class BoxPairs:
    """Detections and objects, paired by their location alone. A row may be UNMATCHED in one."""

    ground_truth: DetectionDataset
    detections: DetectionDataset
    true_rows: np.ndarray
    detected_rows: np.ndarray

    @classmethod
    def match(cls, ground_truth: DetectionDataset, detections: DetectionDataset) -> "BoxPairs":
        """Greedily by score. A detection takes an object of its own class before another."""
        true_boxes, boxes = ground_truth.coco_boxes, detections.coco_boxes
        is_free, pairs = ~ground_truth.ignored, []
        for row in np.argsort(-detections.confidences, kind="stable"):
            image = np.searchsorted(detections.offsets, row, "right") - 1
            rows = np.arange(*ground_truth.offsets[image : image + 2])
            is_crowd = ground_truth.ignored[rows]
            ious = compute_ious(boxes[[row]], true_boxes[rows], is_crowd)
            is_same_class = ground_truth.labels[rows] == detections.labels[row]
            ranks = (ious + is_same_class) * ((ious >= _MIN_IOU) & is_free[rows])
            if ranks.any():
                pairs.append((rows[ranks.argmax()], row))
                is_free[rows[ranks.argmax()]] = False
            elif not (is_crowd & is_same_class & (ious >= _MIN_IOU)).any():
                pairs.append((UNMATCHED, row))
        pairs += [(row, UNMATCHED) for row in np.flatnonzero(is_free)]
        return cls(ground_truth, detections, *np.array(pairs, np.int64).reshape(-1, 2).T)

    def get_labels(self) -> tuple[np.ndarray, np.ndarray]:
        """The true and the detected class of each pair. Background is the last class."""
        background = len(self.ground_truth.classes)
        true_labels = np.append(self.ground_truth.labels, background)[self.true_rows]
        return true_labels, np.append(self.detections.labels, background)[self.detected_rows]

    def compute_confusion_matrix(self) -> np.ndarray:
        """(C + 1) x (C + 1) counts, with a row for each true class."""
        size, (true_labels, labels) = len(self.ground_truth.classes) + 1, self.get_labels()
        return np.bincount(true_labels * size + labels, minlength=size**2).reshape(size, size)
