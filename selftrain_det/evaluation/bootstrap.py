"""A paired bootstrap of the AP difference between two models, over the validation images."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy.sparse import csr_array
from scipy.special import stdtrit

from selftrain_det.evaluation.coco import CocoEvaluation
from selftrain_det.evaluation.matching import IOU_THRESHOLDS, match_detections, sort_by_keys
from selftrain_det.structures.dataset import compute_offsets

RESAMPLE_COUNT = 1000
MIN_IMAGE_COUNT = 5
_RECALL_THRESHOLDS = np.linspace(0, 1, 101)
_ROUNDED_UP = np.flatnonzero(np.arange(101) / 100 < _RECALL_THRESHOLDS)
# Resamples are processed in chunks, so that (images or boxes of a class) x resamples is bounded.
_MAX_CHUNK_ELEMENTS = 2**24


@dataclass(frozen=True)
class Comparison:
    """The difference between two models, in AP points. Training noise is not included."""

    gain: float
    """The candidate's AP minus the baseline's."""
    interval: tuple[float, float] | None
    """The 95% confidence interval of `gain`; None with fewer than MIN_IMAGE_COUNT images."""
    standard_error: float | None
    """None if `interval` is None."""


def compare_evaluations(candidate: CocoEvaluation, baseline: CocoEvaluation) -> Comparison:
    """Compare two evaluations on the same ground truth. The result is deterministic.

    The interval is `gain` ± t * `standard_error`, because a percentile interval is too narrow
    for few images. Only images with boxes count as degrees of freedom.
    """
    ground_truth, gain = candidate.ground_truth, candidate.ap - baseline.ap
    if ground_truth.compute_fingerprint() != baseline.ground_truth.compute_fingerprint():
        raise ValueError("candidate and baseline must be evaluated on the same ground truth")
    if (image_count := len(ground_truth)) < MIN_IMAGE_COUNT:
        return Comparison(gain, None, None)
    rng, counts = np.random.default_rng(0), np.empty((RESAMPLE_COUNT, image_count), np.uint8)
    for resample in counts:
        resample[:] = np.bincount(rng.integers(image_count, size=image_count), None, image_count)
    gains = compute_resampled_aps(candidate, counts) - compute_resampled_aps(baseline, counts)
    gains = gains[~np.isnan(gains)]
    sample_size = max(2, len(np.unique(ground_truth.image_indices[~ground_truth.ignored])))
    variance = gains.var(ddof=1) if len(gains) > 1 else 0.0
    # The bootstrap underestimates the variance by a factor of (n - 1) / n.
    standard_error = float(np.sqrt(variance * sample_size / (sample_size - 1)))
    margin = float(stdtrit(sample_size - 1, 0.975)) * standard_error
    interval = max(gain - margin, -100.0), min(gain + margin, 100.0)
    return Comparison(gain, interval, standard_error)


def compute_resampled_aps(evaluation: CocoEvaluation, counts: np.ndarray) -> np.ndarray:
    """Return the (R,) COCO APs of datasets in which image i occurs `counts[r, i]` times.

    The AP is NaN for a resample without ground-truth boxes.
    """
    ground_truth = evaluation.ground_truth
    is_object = ~ground_truth.ignored
    object_counts = csr_array(
        (is_object.astype(np.float32), (ground_truth.labels, ground_truth.image_indices)),
        shape=(len(ground_truth.classes), len(ground_truth)),
    )
    ranking = _rank_detections(evaluation, counts.max(axis=0))
    row_count = max(len(ranking.images), ground_truth.count_boxes_by_class().max(initial=0))
    chunk_count = min(len(counts), 1 + row_count * len(counts) // _MAX_CHUNK_ELEMENTS)
    aps = []
    for chunk in np.array_split(counts, chunk_count):
        weights = np.ascontiguousarray(chunk.T)[ranking.images].astype(np.int16)
        weights[len(ground_truth) :] = weights[len(ground_truth) :] > ranking.copies[:, None]
        class_totals = (object_counts @ weights[: len(ground_truth)]).astype(np.intp)
        ap_sums = np.zeros(len(chunk))
        for totals, (start, stop) in zip(class_totals, pairwise(ranking.offsets), strict=True):
            ap_sums += _compute_class_aps(ranking, slice(start, stop), weights, totals)
        class_counts = (class_totals > 0).sum(axis=0)
        aps.append(100 * ap_sums / np.where(class_counts, class_counts, np.nan))
    return np.concatenate(aps)


@dataclass(frozen=True)
class _Ranking:
    """D detections in COCO's order: by class, then descending score, then image id."""

    offsets: np.ndarray
    """Class k has the detections from offsets[k] to offsets[k + 1]."""
    true_positive: np.ndarray
    ignored: np.ndarray
    """(T, D) flags, like `true_positive`."""
    weight_rows: np.ndarray
    """(D,) rows of the weight matrix, which gives each detection's multiplicity in a resample."""
    images: np.ndarray
    """The image of each weight row. The first N rows are the N images' counts."""
    copies: np.ndarray
    """Each further row is 1 if its image's count exceeds this number, else 0."""


def _rank_detections(evaluation: CocoEvaluation, max_counts: np.ndarray) -> _Ranking:
    """Sort and match the detections, for resamples with up to `max_counts` copies of each image."""
    detections, image_count = evaluation.detections, len(max_counts)
    matches = match_detections(evaluation.ground_truth, detections, evaluation.detection_limit)
    score_ranks, labels = matches.score_ranks, detections.labels[matches.rows]
    images = detections.image_indices[matches.rows]
    order = sort_by_keys(labels, score_ranks, evaluation.numeric_ids[images])
    order = order[~matches.ignored.all(axis=0).take(order)]
    # Detections that tie within an image repeat as A B A B, not as A A B B. If their outcomes
    # differ, a weight cannot express that, so each possible copy gets a separate entry.
    changes = [np.diff(key[order]) != 0 for key in (labels, score_ranks, images)]
    is_tied = np.sum(changes, axis=0) == 0
    ties = np.cumsum(np.append(False, ~is_tied))[: len(order)]
    differs = np.diff(matches.true_positive.take(order, axis=1)).sum(axis=0) > 0
    is_expanded = np.isin(ties, ties[1:][is_tied & differs])
    repeats = np.where(is_expanded, max_counts[images[order]], 1).astype(np.intp)
    entries = np.repeat(np.arange(len(order)), repeats)
    copies = np.arange(len(entries)) - compute_offsets(repeats)[entries]
    by_copy = np.lexsort((copies, ties[entries]))
    entries, copies = entries[by_copy], copies[by_copy]
    order, is_expanded = order[entries], is_expanded[entries]
    weight_rows = images[order].astype(np.intp)
    keys = copies[is_expanded] * image_count + weight_rows[is_expanded]
    keys, inverse = np.unique(keys, return_inverse=True)
    weight_rows[is_expanded] = image_count + inverse
    return _Ranking(
        offsets=np.searchsorted(labels[order], np.arange(len(detections.classes) + 1)),
        true_positive=matches.true_positive.take(order, axis=1),
        ignored=matches.ignored.take(order, axis=1),
        weight_rows=weight_rows,
        images=np.concatenate([np.arange(image_count), keys % image_count]),
        copies=keys // image_count,
    )


def _compute_class_aps(
    ranking: _Ranking, rows: slice, weights: np.ndarray, object_totals: np.ndarray
) -> np.ndarray:
    """Return one class's (R,) APs from 0 to 1, averaged over the IoU thresholds.

    Precision peaks only at true positives, so this visits them from last to first, for all
    thresholds and resamples at once. NumPy's `accumulate` is several times slower than this loop.

    Args:
        ranking: The detections of all classes.
        rows: The class's range in `ranking`.
        weights: The multiplicity of each weight row in each resample, (rows, R).
        object_totals: The class's number of ground-truth boxes in each resample, (R,).
    """
    weight_rows, lengths = ranking.weight_rows[rows], ranking.true_positive[:, rows].sum(axis=1)
    # With the longest curves first, the curves that have a given step are a prefix.
    curves = np.argsort(-lengths)
    true_positive, ignored = ranking.true_positive[curves, rows], ranking.ignored[curves, rows]
    positions = np.zeros((lengths.max(), len(curves)), np.intp)
    for curve, flags in enumerate(true_positive):
        positions[: flags.sum(), curve] = np.flatnonzero(flags)
    detection_counts, detection_steps = _sum_prefixes(weights, weight_rows, positions + 1)
    if has_ignored := ignored.any():
        ignored_counts, ignored_steps = _count_ignored(weights, weight_rows, ignored, positions)
    all_hit_rows = weight_rows[np.nonzero(true_positive)[1]]
    table, indices = _sum_prefixes(weights, all_hit_rows, compute_offsets(lengths[curves]))
    hit_counts = np.diff(table[indices], axis=0)
    recall_index = _RecallIndex(object_totals)
    envelope, previous, precision_sums = np.zeros((3, *hit_counts.shape), np.float32)
    active_counts = (np.arange(len(positions))[:, None] < lengths).sum(axis=1).tolist()
    hit_rows, hit_steps = np.unique(weight_rows[positions], return_inverse=True)
    hit_weights = weights[hit_rows].astype(np.float32)
    # A detection that a resample lacks can have a precision of 0 / 0, which `fmax` skips.
    with np.errstate(invalid="ignore"):
        for step, active in reversed(list(enumerate(active_counts))):
            envelope, previous, hits = previous, envelope, hit_counts[:active]
            counts = detection_counts.take(detection_steps[step, :active], axis=0)
            if has_ignored:
                counts -= ignored_counts.take(ignored_steps[step, :active], axis=0)
            np.fmax(np.divide(hits, counts, out=counts), previous[:active], out=envelope[:active])
            # A rise of the envelope applies to every recall threshold that this step has reached.
            rise = np.subtract(envelope[:active], previous[:active], out=counts)
            rise *= recall_index.find(hits)
            precision_sums[:active] += rise
            hits -= hit_weights.take(hit_steps[step, :active], axis=0)
            if step % 32 == 0:
                recall_index.limit_to(hit_counts)
    # The threshold with index 0 gets the final envelope.
    return (precision_sums + envelope).mean(axis=0, dtype=float) / len(_RECALL_THRESHOLDS)


def _sum_prefixes(
    weights: np.ndarray, rows: np.ndarray, ends: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return a table and indices, with `table[indices[i]] == weights[rows[: ends[i]]].sum(0)`."""
    # The product is fastest in int16, which cannot overflow on 128 weights of up to 255.
    bounds = np.union1d(ends, np.arange(0, ends.max(initial=0) + 1, 128))
    entries = np.ones(bounds[-1], np.int16), rows[: bounds[-1]], np.append(0, bounds)
    table = (csr_array(entries, shape=(len(bounds), len(weights))) @ weights).astype(np.float32)
    for previous, current in pairwise(table):
        current += previous
    return table, bounds.searchsorted(ends)


def _count_ignored(
    weights: np.ndarray, weight_rows: np.ndarray, ignored: np.ndarray, positions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return a table of cumulative ignored weights, and its row for each of (S, T) `positions`."""
    tables: list[np.ndarray] = []
    steps = np.empty_like(positions)
    for curve, flags in enumerate(ignored):
        ends = flags.cumsum()[positions[:, curve]]
        table, indices = _sum_prefixes(weights, weight_rows[flags], ends)
        steps[:, curve] = sum(map(len, tables)) + indices
        tables.append(table)
    return np.concatenate(tables), steps


class _RecallIndex:
    """Maps true-positive counts to the index of the highest recall threshold that they reach.

    That is floor(100 * recall), except that pycocotools rounds some thresholds up: 35 / 100 is
    below its 0.35. Resamples in which such a recall can occur use a slower lookup table.
    """

    def __init__(self, object_totals: np.ndarray) -> None:
        # The margin outweighs float32 rounding, and is below one box in 30,000.
        self.scales = (100 * (1 + 2**-23) / np.maximum(object_totals, 1)).astype(np.float32)
        needs_table = (np.outer(_ROUNDED_UP, object_totals) % 100 == 0).any(axis=0)
        totals, inverse = np.unique(object_totals[needs_table], return_inverse=True)
        recalls = np.concatenate([[], *(np.arange(n + 1) / max(n, 1) for n in totals)])
        self.table = _RECALL_THRESHOLDS[1:].searchsorted(recalls, "right").astype(np.float32)
        self.table_offsets = compute_offsets(totals + 1)[inverse]
        curve_starts = np.arange(len(IOU_THRESHOLDS))[:, None] * len(object_totals)
        self.flat_indices = curve_starts + np.flatnonzero(needs_table)

    def find(self, hits: np.ndarray) -> np.ndarray:
        """Return the indices for (T, R) true-positive counts, as float32."""
        indices = hits * self.scales
        np.floor(indices, out=indices)
        if self.flat_indices.size:
            flat_indices = self.flat_indices[: len(hits)]
            entries = hits.take(flat_indices).astype(np.intp) + self.table_offsets
            indices.ravel()[flat_indices] = self.table.take(entries)
        return indices

    def limit_to(self, max_hits: np.ndarray) -> None:
        """Skip the table if no count up to `max_hits`, (T, R), reaches a rounded threshold."""
        if (max_hits * self.scales).take(self.flat_indices).max(initial=0) < _ROUNDED_UP[0]:
            self.flat_indices = self.flat_indices[:0]
