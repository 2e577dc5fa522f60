"""The paired bootstrap against pycocotools, and the coverage of its interval."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from selftrain_det.evaluation import bootstrap, matching
from selftrain_det.evaluation.bootstrap import compare_evaluations, compute_resampled_aps
from selftrain_det.evaluation.coco import CocoEvaluation
from selftrain_det.structures.dataset import Box, DetectionDataset, ImageRecord


def generate_ground_truth(rng, image_count, box_counts=(1, 6), class_count=2, crowd_fraction=0):
    records = []
    for image_id in rng.permutation(image_count).tolist():
        boxes = []
        for _ in range(rng.integers(*box_counts)):
            corner, size = rng.integers(0, 60, 2), rng.integers(20, 50, 2)
            is_crowd = rng.random() < crowd_fraction
            boxes.append(Box(*corner, *(corner + size), rng.integers(class_count), is_crowd))
        records.append(ImageRecord(image_id, f"{image_id}.jpg", 120, 120, boxes))
    classes = [str(label) for label in range(class_count + 1)]
    return DetectionDataset.from_records("test", Path(), records, classes, classes)


def simulate_detector(rng, ground_truth, noise=3.0, score_decimals=8):
    """Evaluate noisy boxes with misses, repeats and wrong classes; quality varies by image."""
    rows = np.repeat(np.arange(len(ground_truth.boxes)), 2)
    rows = rows[rng.random(len(rows)) < 0.7]
    images = ground_truth.image_indices[rows]
    errors = (
        rng.normal(0, noise, (len(rows), 4)) * rng.uniform(0.3, 1, len(ground_truth))[images, None]
    )
    random_labels = rng.integers(len(ground_truth.classes), size=len(rows))
    labels = np.where(rng.random(len(rows)) < 0.8, ground_truth.labels[rows], random_labels)
    boxes, scores = ground_truth.boxes[rows] + errors.round(), rng.random(len(rows))
    detections = ground_truth.replace_boxes(images, boxes, labels, scores.round(score_decimals))
    return CocoEvaluation(ground_truth, detections)


def convert_to_pycocotools(dataset):
    columns = dataset.image_indices.tolist(), dataset.labels.tolist(), dataset.coco_boxes.tolist()
    coco = COCO()
    coco.dataset = {
        "images": [{"id": index} for index in range(len(dataset))],
        "categories": [{"id": label} for label in range(len(dataset.classes))],
        "annotations": [
            {"id": row + 1, "image_id": image, "category_id": label, "bbox": box}
            | {"area": box[2] * box[3], "iscrowd": int(dataset.ignored[row])}
            | {"score": dataset.confidences[row]}
            for row, (image, label, box) in enumerate(zip(*columns, strict=True))
        ],
    }
    coco.createIndex()
    return coco


def compute_reference_ap(evaluation, counts):
    """Return pycocotools' AP on a dataset that repeats each image, in the order of the ids."""
    order = np.argsort(evaluation.ground_truth.image_ids)
    images = np.repeat(order, counts[order])
    datasets = evaluation.ground_truth.take(images), evaluation.detections.take(images)
    reference = COCOeval(*map(convert_to_pycocotools, datasets), "bbox")
    reference.params.areaRng = reference.params.areaRng[:1]
    reference.params.maxDets = [evaluation.detection_limit]
    reference.evaluate()
    reference.accumulate()
    precision = reference.eval["precision"]
    return 100 * precision[precision >= 0].mean()


def assert_resamples_match_pycocotools(rng, evaluation, resample_count):
    image_count = len(evaluation.ground_truth)
    counts = rng.multinomial(image_count, [1 / image_count] * image_count, resample_count)
    expected = [compute_reference_ap(evaluation, resample) for resample in counts]
    assert compute_resampled_aps(evaluation, counts) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("score_decimals", [8, 1, 0])
@pytest.mark.parametrize("class_count", [1, 6])
def test_resampled_ap_equals_pycocotools_on_repeated_images(class_count, score_decimals):
    rng = np.random.default_rng(class_count)
    ground_truth = generate_ground_truth(rng, 10, (0, 9), class_count, crowd_fraction=0.2)
    evaluation = simulate_detector(rng, ground_truth, score_decimals=score_decimals)
    assert_resamples_match_pycocotools(rng, evaluation, 12)


def test_recall_thresholds_round_as_in_pycocotools():
    rng = np.random.default_rng(0)
    ground_truth = generate_ground_truth(rng, 10, (10, 11), class_count=1)
    assert_resamples_match_pycocotools(rng, simulate_detector(rng, ground_truth), 3)


def test_detection_limit_and_chunking(monkeypatch):
    monkeypatch.setattr(matching, "_MAX_PAIRS_PER_CHUNK", 50)
    monkeypatch.setattr(bootstrap, "_MAX_CHUNK_ELEMENTS", 400)
    rng = np.random.default_rng(0)
    evaluation = simulate_detector(rng, generate_ground_truth(rng, 3, (95, 100), class_count=1))
    assert (evaluation.detections.labels == 0).sum() > 3 * evaluation.detection_limit
    assert_resamples_match_pycocotools(rng, evaluation, 3)


def count_false_claims(image_count, trial_count):
    """Return how often the interval excludes 0 for two equally good detectors."""
    false_claims = 0
    for seed in range(trial_count):
        rng = np.random.default_rng([image_count, seed])
        ground_truth = generate_ground_truth(rng, image_count)
        evaluations = simulate_detector(rng, ground_truth), simulate_detector(rng, ground_truth)
        low, high = compare_evaluations(*evaluations).interval
        false_claims += not low <= 0 <= high
    return false_claims


@pytest.mark.parametrize("image_count", [5, 10, 20, 50])
def test_interval_covers_zero_in_95_percent_of_trials(monkeypatch, image_count):
    monkeypatch.setattr(bootstrap, "RESAMPLE_COUNT", 200)
    # 15 are expected; hotcoco's bootstrap, which drops repeated draws, gives 39 for 20 images.
    assert 5 <= count_false_claims(image_count, 300) <= 26


def test_better_detector_has_a_positive_interval():
    rng = np.random.default_rng(0)
    ground_truth = generate_ground_truth(rng, 30)
    better, worse = (simulate_detector(rng, ground_truth, noise) for noise in (1.5, 5))
    comparison = compare_evaluations(better, worse)
    assert comparison.gain == better.metrics["AP"] - worse.metrics["AP"]
    assert 0 < comparison.interval[0] < comparison.gain < comparison.interval[1]
    assert comparison == compare_evaluations(better, worse)
    assert compare_evaluations(better, better) == bootstrap.Comparison(0, (0, 0), 0)


def test_fewer_than_five_images_give_no_interval():
    rng = np.random.default_rng(0)
    evaluation = simulate_detector(rng, generate_ground_truth(rng, 4))
    assert compare_evaluations(evaluation, evaluation) == bootstrap.Comparison(0, None, None)


@pytest.mark.parametrize("annotated_image_count", [0, 1, 8])
def test_missing_boxes_give_a_finite_interval(annotated_image_count):
    rng = np.random.default_rng(0)
    evaluation = simulate_detector(rng, ground_truth := generate_ground_truth(rng, 8))
    ground_truth = ground_truth.select_boxes(ground_truth.image_indices < annotated_image_count)
    no_detections = evaluation.detections.select_boxes(evaluation.detections.labels < 0)
    candidate = CocoEvaluation(ground_truth, evaluation.detections)
    comparison = compare_evaluations(candidate, CocoEvaluation(ground_truth, no_detections))
    assert comparison.interval[0] <= comparison.gain <= comparison.interval[1]


def test_different_ground_truth_is_rejected():
    rng = np.random.default_rng(0)
    evaluation = simulate_detector(rng, ground_truth := generate_ground_truth(rng, 8))
    shifted = replace(ground_truth, boxes=ground_truth.boxes + 1)
    with pytest.raises(ValueError, match="same ground truth"):
        compare_evaluations(evaluation, simulate_detector(rng, shifted))


def test_import_does_not_load_torch():
    code = "import sys, selftrain_det.evaluation.bootstrap; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
