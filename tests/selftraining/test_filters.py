import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.mixture import GaussianMixture

from selftrain_det import UserError
from selftrain_det.data.labeled import load_labeled
from selftrain_det.selftraining.filters import apply_filters, build_filters
from selftrain_det.selftraining.filters.thresholds import shrink_counts
from selftrain_det.selftraining.summary import summarize_round
from support import build_tiny_config

BOX, OVERLAPPING_BOX, DISJOINT_BOX = [0.0, 0, 10, 10], [1.0, 0, 11, 10], [30.0, 30, 40, 40]


@pytest.fixture(scope="module")
def images(shapes_directory):
    """16 images with 3 classes."""
    return load_labeled(shapes_directory / "pool.json")[0]


def place_boxes(images, image_indices, labels, scores=None):
    boxes = np.tile(BOX, (len(labels), 1))
    scores = np.ones(len(labels)) if scores is None else np.array(scores)
    return images.replace_boxes(np.array(image_indices), boxes, np.array(labels, np.int32), scores)


def run_filters(detections, labeled, **settings):
    return apply_filters(build_filters(build_tiny_config(SELFTRAIN=settings), labeled), detections)


@given(st.lists(st.integers(0, 500), min_size=1, max_size=12))
def test_shrinkage_preserves_total_order_and_zeros(counts):
    counts = np.sort(counts)
    shrunk = shrink_counts(counts)
    assert shrunk.sum() == pytest.approx(counts.sum())
    assert (np.diff(shrunk) > -1e-9).all()
    assert np.array_equal(shrunk == 0, counts == 0)


@pytest.mark.parametrize(
    "rates, max_error_ratio",
    [([10] * 6, 0.5), ([6, 8, 10, 12, 14, 16], 0.95), ([10, 10, 120], 1.02)],
)
def test_shrinkage_reduces_estimation_error(rates, max_error_ratio):
    sampled_counts = np.random.default_rng(0).poisson(rates, (500, len(rates)))
    shrunk = np.array([shrink_counts(counts) for counts in sampled_counts])
    shrunk_error, raw_error = (
        ((estimate - rates) ** 2 / rates).mean() for estimate in (shrunk, sampled_counts)
    )
    assert shrunk_error < max_error_ratio * raw_error


@pytest.mark.parametrize(
    "second_box, expected_scores", [(DISJOINT_BOX, [0.9, 0.7]), (OVERLAPPING_BOX, [0.9, 0.8, 0.7])]
)
def test_cross_class_nms_skips_classes_that_overlap_in_ground_truth(
    shapes_directory, second_box, expected_scores
):
    images = load_labeled(shapes_directory / "pool.json")[0].take(np.arange(2))
    labeled = images.replace_boxes(
        np.zeros(2, int), np.array([BOX, second_box]), np.arange(2), np.ones(2)
    )
    detections = images.replace_boxes(
        np.array([0, 0, 0, 1]),
        np.array([BOX, OVERLAPPING_BOX, OVERLAPPING_BOX, BOX]),
        np.array([0, 1, 2, 2]),
        np.array([0.9, 0.8, 0.75, 0.7]),
    )
    assert run_filters(detections, labeled, ONE_CLASS=True).scores.tolist() == expected_scores


def test_count_matching_with_ignore_band(images):
    scores = np.linspace(0.995, 0.005, 100)
    detections = place_boxes(images, np.arange(100) % 16, [0] * 100, scores)
    labeled = place_boxes(images, range(16), [0] * 16)
    selected = run_filters(detections, labeled, THRESHOLD=0.2, MATCH_COUNTS=1, IGNORE_BAND=0.5)
    assert sorted(selected.scores[~selected.ignored]) == sorted(scores[:16])
    assert sorted(selected.scores[selected.ignored]) == sorted(scores[16:24])
    assert len(run_filters(detections, labeled, THRESHOLD=0.5).boxes) == 50


@given(st.integers(0, 2**31), st.floats(0.2, 2), st.floats(0.2, 3))
def test_soft_band_weight_decreases_with_rank_in_class(images, seed, count_ratio, ignore_ratio):
    rng = np.random.default_rng(seed)
    scores, labels = (rng.permutation(200) + 0.5) / 200, rng.integers(2, size=200)
    detections = place_boxes(images, rng.integers(16, size=200), labels, scores)
    labeled = place_boxes(images, np.arange(48) % 16, [0] * 16 + [1] * 32)
    settings = {"THRESHOLD": 0.2, "MATCH_COUNTS": count_ratio, "IGNORE_BAND": ignore_ratio}
    selected = run_filters(detections, labeled, **settings, SOFT_BAND=True)
    assert sorted(selected.scores) == sorted(scores[scores >= 0.2])
    assert not selected.ignored.any()
    for row, (score, label) in enumerate(zip(selected.scores, selected.labels, strict=True)):
        rank = ((labels == label) & (scores > score)).sum() + 0.5
        count = 16 * count_ratio * (label + 1)
        expected = np.interp(rank, [count, count * (1 + ignore_ratio)], [1, 0])
        assert selected.weights[row] == pytest.approx(expected, abs=1e-5)


def test_count_cap_ranks_down_an_image_with_surplus_boxes(images):
    images = images.take(np.arange(2))
    detections = place_boxes(images, [0, 0, 0, 1], [0] * 4, [0.9, 0.88, 0.86, 0.6])
    labeled = place_boxes(images, [0, 0], [0, 0])
    selected = run_filters(detections, labeled, CAP_COUNTS=True)
    assert selected.scores.tolist() == [0.9, 0.88, 0.6]
    assert selected.ignored.tolist() == [True, True, False]
    soft_band = {"MATCH_COUNTS": 0.5, "IGNORE_BAND": 2, "SOFT_BAND": True}
    selected = run_filters(detections, labeled, CAP_COUNTS=True, **soft_band)
    assert selected.weights.tolist() == [0.75, 0.25, 0, 1]
    summary = summarize_round("", detections, selected, 0.5)
    assert (summary.box_counts[0], summary.min_scores[0]) == (3, 0.6)


@pytest.mark.parametrize("labeled_count, expected_count", [(5, 5), (6, 9)])
def test_dense_class_has_no_count_cap(images, labeled_count, expected_count):
    detections = place_boxes(images, [0] * 9, [0] * 9, np.linspace(0.9, 0.6, 9))
    labeled = place_boxes(images, [0] * labeled_count, [0] * labeled_count)
    assert len(run_filters(detections, labeled, CAP_COUNTS=True).labels) == expected_count


def test_unregistered_filter_is_rejected(images):
    with pytest.raises(UserError, match="SELFTRAIN.FILTERS names 'Missing'.*--import"):
        run_filters(images, images, FILTERS=["Missing"])


@pytest.mark.parametrize("seed", range(8))
def test_mixture_threshold_matches_scikit_learn(images, seed):
    rng = np.random.default_rng(seed)
    count = rng.integers(20, 400)
    scores = (
        np.append(rng.beta(2, 8, count), rng.beta(9, 2, count // 3)).round(3).clip(0.001, 0.999)
    )
    image_indices = rng.integers(16, size=len(scores))
    groups = (np.sort(scores[image_indices == image])[::-1] for image in range(16))
    offered = np.concatenate([group[: round(group.sum())] for group in groups])[:, None]
    starts = {"means_init": [offered.min(axis=0), offered.max(axis=0)], "weights_init": [0.5, 0.5]}
    mixture = GaussianMixture(2, precisions_init=np.ones((2, 1, 1)), **starts).fit(offered)
    upper = offered[mixture.predict(offered) == 1]
    expected = upper[mixture.score_samples(upper).argmax(), 0]
    detections = place_boxes(images, image_indices, [0] * len(scores), scores + 1e-6)
    kept = run_filters(detections, images, MIXTURE_THRESHOLDS=True, THRESHOLD=0.05)
    assert kept.scores.min() == pytest.approx(expected, abs=1e-5)


def test_mixture_threshold_of_few_scores_is_the_configured_one(images):
    detections = place_boxes(images, [0, 0, 0], [1, 1, 1], [0.2, 0.6, 0.9])
    kept = run_filters(detections, images, MIXTURE_THRESHOLDS=True, THRESHOLD=0.3)
    assert kept.scores.tolist() == [0.6, 0.9]
