from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from selftrain_det.evaluation.coco import CocoEvaluation
from selftrain_det.evaluation.operating_point import BoxPairs
from selftrain_det.structures.dataset import Box, DetectionDataset, ImageRecord


def build_dataset(boxes):
    records = [ImageRecord(1, "a.jpg", 10_000, 100, boxes)]
    return DetectionDataset.from_records("", Path(), records, ["a", "b"], [1, 2])


def build_box(position, label, **fields):
    return Box(20 * position, 0, 20 * position + 10, 10, label, **fields)


@given(st.lists(st.tuples(st.booleans(), st.integers(6, 94)), min_size=1, max_size=30))
def test_threshold_has_the_best_f1_of_a_brute_force_search(rows):
    is_correct, scores = (
        np.array([x for x, _ in rows]),
        np.array([x for _, x in rows]) / 100 + 0.005,
    )
    ground_truth = build_dataset([build_box(n, 0) for n in [*np.flatnonzero(is_correct), 99]])
    detections = build_dataset([build_box(n, 0, score=x) for n, x in enumerate(scores)])
    point = CocoEvaluation(ground_truth, detections).operating_point

    def compute_f1(threshold):
        is_kept = scores >= threshold
        return 2 * (is_kept & is_correct).sum() / (is_kept.sum() + is_correct.sum() + 1)

    assert compute_f1(point["threshold"]) >= 0.99 * max(map(compute_f1, scores)) - 1e-9
    correct_count = (is_correct & (scores >= point["threshold"])).sum()
    assert point["recall"] == pytest.approx(100 * correct_count / (is_correct.sum() + 1))


def test_confusion_matrix_counts_each_kind_of_error():
    ground_truth = build_dataset(
        [*(build_box(n, 0) for n in range(3)), build_box(3, 1, ignored=True)]
    )
    # Correct, a duplicate, another class, inside a crowd, and on background. Object 2 is missed.
    detected = [(0, 0, 0.9), (0, 0, 0.8), (1, 1, 0.7), (3, 1, 0.6), (7, 1, 0.5)]
    detections = build_dataset([build_box(n, label, score=x) for n, label, x in detected])
    matrix = BoxPairs.match(ground_truth, detections).compute_confusion_matrix()
    assert matrix.tolist() == [[1, 1, 1], [0, 0, 0], [1, 1, 0]]
