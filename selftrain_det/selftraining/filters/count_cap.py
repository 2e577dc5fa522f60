"""Ranks down the boxes of an image that has more of a class than any labeled image."""

from dataclasses import replace

import numpy as np

from selftrain_det.config import Config
from selftrain_det.selftraining.filters.base import FILTER_REGISTRY, PseudoLabelFilter
from selftrain_det.selftraining.scores import ScoreStatistics
from selftrain_det.structures.dataset import DetectionDataset

# Every image of a crowded class has uncertain boxes, which say nothing about its confident ones.
_MAX_CAP, _NO_CAP = 5, 2**31


@FILTER_REGISTRY.register()
class CountCap(PseudoLabelFilter):
    """Sets `ranking_scores` to each score minus that of the first box past its class's cap."""

    def __init__(self, cfg: Config, labeled: DetectionDataset) -> None:
        groups, counts = np.unique(_get_groups(labeled), return_counts=True)
        max_counts = np.zeros(len(labeled.classes), np.int64)
        np.maximum.at(max_counts, groups % len(labeled.classes), counts)
        self.max_boxes_per_image = np.where(max_counts > _MAX_CAP, _NO_CAP, max_counts)

    def __call__(self, labels: DetectionDataset, statistics: ScoreStatistics) -> DetectionDataset:
        groups, scores = _get_groups(labels), labels.confidences
        order = np.lexsort((-scores, groups))
        surplus = np.searchsorted(groups[order], groups) + self.max_boxes_per_image[labels.labels]
        surplus = surplus.clip(max=len(order))
        has_surplus = np.append(groups[order], -1)[surplus] == groups
        surplus_scores = np.append(scores[order], np.float32(0))[surplus]
        return replace(labels, ranking_scores=scores - np.where(has_surplus, surplus_scores, 0))


def _get_groups(dataset: DetectionDataset) -> np.ndarray:
    """For each box, one integer for its image and class."""
    return dataset.image_indices.astype(np.int64) * len(dataset.classes) + dataset.labels
