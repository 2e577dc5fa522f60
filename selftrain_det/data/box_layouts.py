"""Compares the box layouts of pairs of images, allowing for a small common shift."""

from typing import NamedTuple

import numpy as np

MAX_SHIFT = 0.12
"""The largest shift between near-duplicates, as a fraction of the image size."""
# The largest error of each edge of a matched box, as a fraction of the box size.
_EDGE_TOLERANCE = 0.3
_MIN_DICE = 0.6
_MAX_SAMPLED_BOXES, _ANCHOR_COUNT, _SHIFTS_PER_ANCHOR = 12, 2, 2
_MAX_CHUNK_ELEMENTS = 2**18


class BoxLayouts(NamedTuple):
    boxes: np.ndarray
    """(M, 4) corners as fractions of the image size, by image and then by descending area."""
    offsets: np.ndarray
    """Image i has the boxes from offsets[i] to offsets[i + 1]."""

    def compute_features(self) -> np.ndarray:
        """Return (N, 6) vectors that are close for similar layouts: the moments of the boxes."""
        counts = np.diff(self.offsets)
        images = np.repeat(np.arange(len(counts)), counts)

        def average(values: np.ndarray) -> np.ndarray:
            sums = [np.bincount(images, column, len(counts)) for column in values.T]
            return np.transpose(sums / np.maximum(counts, 1))

        centers = (self.boxes[:, :2] + self.boxes[:, 2:]) / 2
        means, sizes = average(centers), average(self.boxes[:, 2:] - self.boxes[:, :2])
        deviations = np.sqrt(average((centers - means[images]) ** 2))
        # A shift changes only the means.
        return np.hstack([means, 3 * deviations, 3 * sizes])

    def compute_p_values(self, pairs: np.ndarray) -> np.ndarray:
        """Return how likely random layouts would agree as well as each of the (P, 2) `pairs`.

        The value is infinite if too few boxes agree, or if either image has none.
        """
        counts, probabilities = np.diff(self.offsets)[pairs], np.full(len(pairs), np.inf)
        can_agree = 2 * counts.min(axis=1) >= _MIN_DICE * counts.sum(axis=1).clip(min=1)
        # Pairs with the same box counts form dense arrays.
        keys = np.where(can_agree, counts[:, 0] * (counts.max(initial=0) + 1) + counts[:, 1], -1)
        order = np.argsort(keys)[np.count_nonzero(~can_agree) :]
        for rows in filter(len, np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)):
            first_count, second_count = counts[rows[0]]
            sample_count = min(first_count, _MAX_SAMPLED_BOXES)
            sample = np.arange(sample_count) * first_count // sample_count
            chunk_count = 1 + len(rows) * sample_count * second_count // _MAX_CHUNK_ELEMENTS
            for chunk in np.array_split(rows, min(chunk_count, len(rows))):
                starts = self.offsets[pairs[chunk]].T
                first = self.boxes[starts[0] + sample[:, None]]
                second = self.boxes[starts[1] + np.arange(second_count)[:, None]]
                probabilities[chunk] = _compare_layouts(first, second, first_count)
        return probabilities


def _compare_layouts(first: np.ndarray, second: np.ndarray, first_count: int) -> np.ndarray:
    """Return the (P,) p-values of (A, P, 4) sampled boxes against (B, P, 4) boxes."""
    first, second = (np.ascontiguousarray(np.moveaxis(x, 2, 0)) for x in (first, second))
    sizes = first[2:] - first[:2]
    tolerances = _EDGE_TOLERANCE * np.concatenate([sizes, sizes])[:, :, None]
    errors = second[:, None] - first[:, :, None]
    # Corner, first box, second box, pair.
    match_probabilities = (second.shape[1] * (2 * _EDGE_TOLERANCE) ** 2 * sizes.prod(axis=0)).clip(
        max=1
    )
    best = np.full(first.shape[2], np.inf)
    for anchor in range(min(_ANCHOR_COUNT, first.shape[1])):
        shifts = (errors[:2, anchor] + errors[2:, anchor]) / 2
        distances = np.abs(shifts).max(axis=0)
        size_errors = np.abs(errors[2:, anchor] - errors[:2, anchor]).sum(axis=0)
        for partners in np.argsort(distances + 4 * size_errors, axis=0)[:_SHIFTS_PER_ANCHOR]:
            columns = np.arange(len(partners))
            shift, distance = shifts[:, partners, columns], distances[partners, columns]
            residuals = np.abs(errors - np.concatenate([shift, shift])[:, None, None])
            is_matched = (residuals <= tolerances).all(axis=0).any(axis=1)
            match_counts = np.minimum(is_matched.mean(axis=0) * first_count, second.shape[1])
            agrees = 2 * match_counts >= _MIN_DICE * (first_count + second.shape[1])
            # The anchor matches by construction, so its evidence is the shortness of the shift.
            is_matched[anchor] = False
            probabilities = np.where(is_matched, match_probabilities, 1).prod(axis=0)
            probabilities *= second.shape[1] * (2 * distance) ** 2
            best = np.where(agrees & (distance <= MAX_SHIFT), np.minimum(best, probabilities), best)
    return best
