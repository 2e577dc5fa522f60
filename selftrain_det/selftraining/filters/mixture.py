"""Consistent-Teacher's thresholds (Wang et al. 2023): two Gaussians over each class's scores."""

import numpy as np

from selftrain_det.selftraining.filters.base import FILTER_REGISTRY
from selftrain_det.selftraining.filters.thresholds import ScoreThreshold
from selftrain_det.selftraining.scores import ScoreStatistics
from selftrain_det.structures.dataset import DetectionDataset

_MIN_DISTINCT_SCORES = 4
# scikit-learn's defaults, with which the published results were made.
_MAX_ITERATIONS, _TOLERANCE, _MIN_VARIANCE = 100, 1e-3, 1e-6


@FILTER_REGISTRY.register()
class MixtureThreshold(ScoreThreshold):
    """Raises each class's threshold to the densest score that belongs to the upper Gaussian."""

    def __call__(self, labels: DetectionDataset, statistics: ScoreStatistics) -> DetectionDataset:
        candidates = labels.select_boxes(_find_top_boxes(labels))
        histogram = statistics(candidates, candidates.confidences)
        return super().__call__(labels, lambda *_: histogram)

    def compute_thresholds(self, histogram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        thresholds = np.array(list(map(fit_mixture_threshold, histogram)))
        thresholds = thresholds.clip(min=self.threshold).astype(np.float32)
        return thresholds, thresholds


def _find_top_boxes(labels: DetectionDataset) -> np.ndarray:
    """Flags each image's best boxes, as many as the sum of its scores."""
    images, scores = labels.image_indices, labels.confidences
    ranks = np.empty(len(scores), np.int64)
    ranks[np.lexsort((-scores, images))] = np.arange(len(scores)) - labels.offsets[images]
    return ranks < np.bincount(images, scores, len(labels)).round()[images]


def fit_mixture_threshold(counts: np.ndarray) -> float:
    """Fit two Gaussians to a histogram over [0, 1] by expectation-maximization. 0 if that fails."""
    if len(bins := np.flatnonzero(counts)) < _MIN_DISTINCT_SCORES:
        return 0
    scores, fractions = bins / len(counts), counts[bins] / counts.sum()
    means, variances, weights = scores[[0, -1], None], np.ones(1), np.full(1, 0.5)
    likelihoods = [-np.inf]
    while True:
        log_densities = np.log(weights**2 / variances) / 2 - (scores - means) ** 2 / (2 * variances)
        log_total = np.logaddexp(*log_densities)
        has_converged = len(likelihoods) > 2 and abs(likelihoods[-1] - likelihoods[-2]) < _TOLERANCE
        if has_converged or len(likelihoods) > _MAX_ITERATIONS:
            break
        likelihoods.append(fractions @ log_total)
        masses = np.exp(log_densities - log_total) * fractions
        weights = masses.sum(axis=1, keepdims=True) + 1e-12
        means = (masses * scores).sum(axis=1, keepdims=True) / weights
        variances = (masses * (scores - means) ** 2).sum(axis=1, keepdims=True) / weights
        variances += _MIN_VARIANCE
    is_upper = log_densities[1] > log_densities[0]
    return scores[is_upper][log_total[is_upper].argmax()] if is_upper.any() else 0
