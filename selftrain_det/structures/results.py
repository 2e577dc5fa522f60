"""The content of results.json, and summaries for reports."""

from dataclasses import dataclass
from typing import Any, Literal, TypedDict

import numpy as np

from selftrain_det.structures.dataset import DetectionDataset

type Metrics = dict[str, float | None]
"""COCO's 12 metrics from 0 to 100; None for an object size that has no ground truth."""


class Verdict(TypedDict):
    outcome: Literal["helped", "hurt", "cannot tell"]
    sentence: str
    candidate: str | None
    """The best model that used the unlabeled images."""
    baseline: str
    """The best model that did not."""
    student_gain: float | None
    """The student's AP minus its control's."""
    gain: float | None
    interval: list[float] | None


class BaselineComparison(TypedDict):
    gain: float
    interval: list[float] | None


class OperatingPoint(TypedDict):
    """At 0.5 IoU, over all boxes, from 0 to 100."""

    threshold: float
    precision: float | None
    """None if no box reaches the threshold."""
    recall: float


class EvaluationResults(TypedDict, total=False):
    """Also has the other keys of `Metrics`. It is empty if there was no validation data."""

    AP: float
    AP50: float
    AP75: float
    per_class: dict[str, float | None]
    max_detections: int
    operating_point: OperatingPoint
    segm: dict[str, Any]
    """The `Metrics` and `per_class` of the masks, if both the model and the labels have some."""
    comparison: BaselineComparison
    detection_files: dict[str, str]
    """The hash of the file that `evaluate` wrote, by name."""


class TrainingResults(EvaluationResults):
    """The metrics at the top level are those of the delivered model."""

    models: dict[str, EvaluationResults]
    delivered: str
    verdict: Verdict | None
    notes: list[str]


@dataclass(frozen=True)
class RoundSummary:
    """The pseudo-labels of one round, for C classes."""

    title: str
    image_count: int
    box_counts: np.ndarray
    """C counts of the boxes that are trained on."""
    min_scores: np.ndarray
    """C lowest scores among those boxes."""
    histogram: np.ndarray
    """All stored boxes by score."""
    confident_per_image: np.ndarray
    """C counts per image of the boxes from SELFTRAIN.THRESHOLD up, before any filter."""
    examples: DetectionDataset
