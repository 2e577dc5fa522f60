"""Suppresses a teacher's second class for one object."""

from collections.abc import Iterator

import numpy as np
import torch
from torchvision.ops import box_iou

from selftrain_det.config import Config
from selftrain_det.layers.box_neighborhoods import iterate_neighborhoods
from selftrain_det.modeling.box_fusion import SAME_OBJECT_IOU
from selftrain_det.selftraining.filters.base import FILTER_REGISTRY, PseudoLabelFilter
from selftrain_det.selftraining.scores import ScoreStatistics
from selftrain_det.structures.dataset import DetectionDataset


@FILTER_REGISTRY.register()
class CrossClassNms(PseudoLabelFilter):
    """Drops a box that a box of another class overlaps and outscores, unless those classes also
    overlap in a labeled image. Count matching would else fill a rare class with such boxes."""

    def __init__(self, cfg: Config, labeled: DetectionDataset) -> None:
        self.exclusive_class_pairs = ~np.eye(len(labeled.classes), dtype=bool)
        for first, second in _iterate_overlaps(labeled):
            self.exclusive_class_pairs[labeled.labels[first], labeled.labels[second]] = False

    def __call__(self, labels: DetectionDataset, statistics: ScoreStatistics) -> DetectionDataset:
        keep, scores = np.ones(len(labels.boxes), bool), labels.confidences
        for first, second in _iterate_overlaps(labels):
            is_exclusive = self.exclusive_class_pairs[labels.labels[first], labels.labels[second]]
            keep[first[is_exclusive & (scores[second] > scores[first])]] = False
        return labels.select_boxes(keep)


def _iterate_overlaps(dataset: DetectionDataset) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The two rows of the ordered pairs of boxes that cover the same object, in chunks."""
    for index in range(len(dataset)):
        corners, offset = (
            torch.tensor(dataset.boxes[dataset.get_rows(index)]),
            dataset.offsets[index],
        )
        for rows, nearby in iterate_neighborhoods(corners, corners):
            first, second = (box_iou(corners[rows], corners[nearby]) > SAME_OBJECT_IOU).nonzero().T
            yield rows[first].numpy() + offset, nearby[second].numpy() + offset
