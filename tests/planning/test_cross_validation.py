from dataclasses import replace

import numpy as np
import pytest

from selftrain_det.data.synthetic import generate_shapes
from selftrain_det.planning.cross_validation import OutOfFoldScorer


@pytest.fixture(scope="module")
def labeled(tmp_path_factory):
    return generate_shapes(tmp_path_factory.mktemp("shapes"), "labeled", 30, 0)


def build_scorer(labeled, **detections):
    return OutOfFoldScorer(labeled, np.arange(len(labeled)), detections)


def test_complementary_candidates_are_fused_and_useless_ones_are_not(labeled):
    perfect = replace(labeled, scores=np.full(len(labeled.boxes), 0.9))
    is_common = np.arange(len(labeled.boxes)) % 3 > 0
    scorer = build_scorer(
        labeled,
        useless=replace(perfect, boxes=perfect.boxes + 500),
        rare=perfect.select_boxes(~is_common),
        common=perfect.select_boxes(is_common),
        redundant=perfect.select_boxes(is_common),
    )
    weights = scorer.select_weights()
    assert list(weights) == ["common", "rare"]
    assert scorer.compute_ap(weights) == pytest.approx(100)


@pytest.mark.parametrize("scale", [0.5, 1])
def test_thresholds_follow_the_scale_of_the_scores(labeled, scale):
    """Boxes under 0.3 are all false, and those above 0.6 all correct."""
    count, rng = len(labeled.boxes), np.random.default_rng(0)
    scores = np.concatenate([rng.uniform(0.3, 1, count), rng.uniform(0, 0.6, count)])
    indices, labels = np.tile(labeled.image_indices, 2), np.tile(labeled.labels, 2)
    boxes = np.concatenate([labeled.boxes, labeled.boxes + 500])
    scorer = build_scorer(labeled, a=labeled.replace_boxes(indices, boxes, labels, scale * scores))
    assert scorer.select_thresholds({"a": 1}) == pytest.approx((0.3 * scale, 0.6 * scale), abs=0.07)


def test_no_correct_box_gives_no_thresholds(labeled):
    wrong = replace(labeled, boxes=labeled.boxes + 500, scores=np.ones(len(labeled.boxes)))
    assert build_scorer(labeled, a=wrong).select_thresholds({"a": 1}) is None
