"""Histograms of detection scores."""

from collections.abc import Callable, Iterator

import numpy as np

from selftrain_det.structures.dataset import DetectionDataset

SCORE_BINS = 1000

type ScoreStatistics = Callable[[DetectionDataset, np.ndarray], np.ndarray]
"""From boxes and their M scores to the pool's C x SCORE_BINS histogram of boxes per image."""


def compute_dataset_statistics(labels: DetectionDataset, scores: np.ndarray) -> np.ndarray:
    """The `ScoreStatistics` of a dataset that is the whole pool."""
    return compute_score_histogram(labels, scores) / len(labels)


def compute_score_histogram(
    labels: DetectionDataset, scores: np.ndarray, bin_count: int = SCORE_BINS
) -> np.ndarray:
    """C x `bin_count` box counts, by class and score."""
    counts = np.zeros(len(labels.classes) * bin_count, np.int64)
    for rows in iterate_chunks(len(scores)):
        cells = labels.labels[rows] * bin_count + get_score_bins(scores[rows], bin_count)
        counts += np.bincount(cells, minlength=len(counts))
    return counts.reshape(-1, bin_count)


def get_score_bins(scores: np.ndarray, bin_count: int = SCORE_BINS) -> np.ndarray:
    return (scores * bin_count).astype(np.int32).clip(0, bin_count - 1)


def iterate_chunks(count: int, size: int = 2**18) -> Iterator[slice]:
    """For ten million boxes at once, the temporary arrays would be larger than the boxes."""
    return (slice(start, start + size) for start in range(0, count, size))


def format_score_distribution(labels: DetectionDataset) -> str:
    scores = labels.confidences
    counts = compute_score_histogram(labels, scores, 10).sum(axis=0)
    bars = ["#" * int(40 * count / max(counts.max(), 1)) for count in counts]
    lines = [
        f"  {index / 10:.1f}-{(index + 1) / 10:.1f} {count:>9} {bars[index]}"
        for index, count in enumerate(counts)
    ]
    highest = f"the highest is {scores.max():.3f}" if len(scores) else "there are none"
    return "\n".join([f"Scores of the stored boxes in {len(labels)} images ({highest}):", *lines])
