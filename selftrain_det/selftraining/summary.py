"""Statistics of a round of pseudo-labels."""

import numpy as np

from selftrain_det.selftraining.scores import compute_score_histogram
from selftrain_det.structures.dataset import DetectionDataset, sample_indices
from selftrain_det.structures.results import RoundSummary

_HISTOGRAM_BINS, _EXAMPLE_COUNT = 20, 6


def summarize_round(
    title: str, stored: DetectionDataset, selected: DetectionDataset, threshold: float
) -> RoundSummary:
    """`selected` is `stored` after the filters, and `threshold` is SELFTRAIN.THRESHOLD."""
    if selected.weights is not None:
        selected = selected.select_boxes(selected.weights > 0)
    confident_labels = stored.labels[stored.confidences >= threshold]
    return RoundSummary(
        title,
        image_count=len(selected),
        box_counts=selected.count_boxes_by_class(),
        min_scores=_find_min_scores(selected, ~selected.ignored, threshold),
        histogram=compute_score_histogram(stored, stored.confidences, _HISTOGRAM_BINS).sum(axis=0),
        confident_per_image=np.bincount(confident_labels, minlength=len(stored.classes))
        / len(stored),
        examples=selected.take(sample_indices(len(selected), _EXAMPLE_COUNT / len(selected), 0)),
    )


def _find_min_scores(labels: DetectionDataset, mask: np.ndarray, default: float) -> np.ndarray:
    """For each class, the lowest score among the boxes in `mask`, or `default` if it has none."""
    min_scores = np.full(len(labels.classes), np.inf, labels.confidences.dtype)
    np.minimum.at(min_scores, labels.labels[mask], labels.confidences[mask])
    return np.where(np.isinf(min_scores), default, min_scores)
