"""Filters by score: a fixed threshold, or thresholds that match the labeled set's box counts."""

from dataclasses import replace

import numpy as np

from selftrain_det.config import Config
from selftrain_det.selftraining.filters.base import FILTER_REGISTRY, PseudoLabelFilter
from selftrain_det.selftraining.scores import (
    SCORE_BINS,
    ScoreStatistics,
    get_score_bins,
    iterate_chunks,
)
from selftrain_det.structures.dataset import DetectionDataset


@FILTER_REGISTRY.register()
class ScoreThreshold(PseudoLabelFilter):
    """Keeps the boxes from SELFTRAIN.THRESHOLD up. If their ranking score is below it, they are
    ignore regions, and if that is not positive, background."""

    def __init__(self, cfg: Config, labeled: DetectionDataset) -> None:
        self.threshold = self.min_score = cfg.SELFTRAIN.THRESHOLD

    def __call__(self, labels: DetectionDataset, statistics: ScoreStatistics) -> DetectionDataset:
        keep, ignored = self._compute_masks(labels, labels.confidences, statistics)
        if (ranking_scores := labels.ranking_scores) is not None:
            _, ignored = self._compute_masks(labels, ranking_scores, statistics)
            keep = (keep & (ranking_scores > 0)) | ~ignored
        return replace(labels, ignored=labels.ignored | ignored).select_boxes(keep)

    def compute_thresholds(self, histogram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each class, the minimum score of an object, and that of an ignore region."""
        thresholds = np.full(len(histogram), self.threshold, np.float32)
        return thresholds, thresholds

    def _compute_masks(
        self, labels: DetectionDataset, scores: np.ndarray, statistics: ScoreStatistics
    ) -> tuple[np.ndarray, np.ndarray]:
        object_scores, ignore_scores = self.compute_thresholds(statistics(labels, scores))
        keep, ignored = np.empty((2, len(scores)), bool)
        for rows in iterate_chunks(len(scores)):
            keep[rows] = scores[rows] >= ignore_scores[labels.labels[rows]]
            ignored[rows] = scores[rows] < object_scores[labels.labels[rows]]
        return keep, ignored


@FILTER_REGISTRY.register()
class SoftThreshold(PseudoLabelFilter):
    """Weights rise from 0 at SELFTRAIN.THRESHOLD to 1 at SELFTRAIN.FULL_WEIGHT_SCORE."""

    def __init__(self, cfg: Config, labeled: DetectionDataset) -> None:
        self.min_score, self.full_score = cfg.SELFTRAIN.THRESHOLD, cfg.SELFTRAIN.FULL_WEIGHT_SCORE

    def __call__(self, labels: DetectionDataset, statistics: ScoreStatistics) -> DetectionDataset:
        scores = labels.confidences if labels.ranking_scores is None else labels.ranking_scores
        weights = np.interp(scores, (self.min_score, self.full_score), (0, 1)).astype(np.float32)
        weights *= 1 if labels.weights is None else labels.weights
        return replace(labels, weights=weights).select_boxes(weights > 0)


@FILTER_REGISTRY.register()
class CountMatching(ScoreThreshold):
    """Raises each class's threshold until the pool has at most the expected boxes per image."""

    def __init__(self, cfg: Config, labeled: DetectionDataset) -> None:
        super().__init__(cfg, labeled)
        settings, counts = cfg.SELFTRAIN, labeled.count_boxes_by_class()
        counts = shrink_counts(counts) if settings.SHRINK_COUNTS else counts
        self.expected_per_image = settings.MATCH_COUNTS * (counts / len(labeled))
        self.ignore_ratio = settings.IGNORE_BAND
        if self.ignore_ratio and not settings.SOFT_BAND:
            self.min_score /= 2

    def compute_thresholds(self, histogram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        def find_scores(counts: np.ndarray) -> np.ndarray:
            bins = (_count_from_top(histogram) > counts[:, None]).sum(axis=1)
            return bins.clip(max=SCORE_BINS - 1) / SCORE_BINS

        band_counts = self.expected_per_image * (1 + self.ignore_ratio)
        return (
            np.maximum(find_scores(self.expected_per_image), np.float32(self.threshold)),
            np.maximum(find_scores(band_counts), self.min_score),
        )


@FILTER_REGISTRY.register()
class SoftCountMatching(CountMatching):
    """Weights fall from 1 at the expected count to 0 at the end of the band.

    Boxes of weight 0 are kept, so that crops are also placed over these hard negatives.
    """

    def __call__(self, labels: DetectionDataset, statistics: ScoreStatistics) -> DetectionDataset:
        scores = labels.confidences if labels.ranking_scores is None else labels.ranking_scores
        histogram = statistics(labels, scores)
        ranks = _count_from_top(histogram) - histogram / 2
        ranks /= np.maximum(self.expected_per_image, 1e-30)[:, None]
        table = (1 - (ranks - 1) / self.ignore_ratio).clip(0, 1).astype(np.float32)
        weights = (scores > 0) * table[labels.labels, get_score_bins(scores)]
        weights *= 1 if labels.weights is None else labels.weights
        return replace(labels, weights=weights).select_boxes(labels.confidences >= self.threshold)


def _count_from_top(histogram: np.ndarray) -> np.ndarray:
    return histogram[:, ::-1].cumsum(axis=1)[:, ::-1]


def shrink_counts(counts: np.ndarray) -> np.ndarray:
    """An empirical Bayes estimate of class counts: the root of a Poisson count has variance 1/4."""
    is_present = counts > 0
    roots = np.sqrt(counts[is_present])
    if len(roots) < 2:
        return counts
    shrinkage = 0.25 / max(roots.var(ddof=1), 0.25)
    estimates = np.zeros(len(counts))
    estimates[is_present] = (roots + shrinkage * (roots.mean() - roots)) ** 2
    return estimates * counts.sum() / estimates.sum()
