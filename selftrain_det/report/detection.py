"""The HTML report on one or more detectors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from selftrain_det.evaluation.coco import CocoEvaluation
from selftrain_det.evaluation.operating_point import BoxPairs
from selftrain_det.report.curves import build_training_charts
from selftrain_det.report.errors import build_confusion_matrix, build_error_figures
from selftrain_det.report.pages import (
    Chart,
    Figure,
    Series,
    build_figures,
    build_overlays,
    write_page,
)
from selftrain_det.structures.dataset import DetectionDataset, sample_indices
from selftrain_det.structures.results import RoundSummary, Verdict

_FIGURE_COUNT, _MAX_CLASS_CURVES = 6, 8
_PERCENT_TICKS = {float(value): str(value) for value in range(0, 101, 20)}
_ERROR_TYPE_NAMES = {
    "Cls": "Classification error",
    "Loc": "Localization error",
    "Both": "Classification and localization error",
    "Dupe": "Duplicate detection",
    "Bkg": "Background error",
    "Miss": "Missed object",
}


@dataclass(frozen=True)
class ModelFacts:
    milliseconds: float
    megabytes: float
    directory: str
    """Relative to the run's."""
    log_directory: Path | None
    """None for a model of another run."""


@dataclass(frozen=True)
class RunFacts:
    """What the report of a training run has beyond that of an evaluation."""

    models: Mapping[str, ModelFacts]
    verdict: Verdict | None
    rounds: Sequence[RoundSummary]
    label_next: Sequence[Path]
    has_background: bool
    """Whether a labeled image has no object."""
    has_pool: bool


def write_detection_report(
    path: Path,
    models: Mapping[str, CocoEvaluation],
    delivered: str,
    notes: Sequence[str] = (),
    run: RunFacts | None = None,
) -> None:
    """Write the report to `path`. `models` is empty if there is no validation set."""
    rounds, facts = (run.rounds, run.models) if run else ((), {})
    logs = {name: x.log_directory for name, x in facts.items() if x.log_directory}
    write_page(
        path,
        "detection.html",
        models=models,
        delivered=delivered,
        notes=notes,
        run=run,
        rounds=rounds,
        training_charts=build_training_charts(logs, {name: x.ap for name, x in models.items()}),
        score_chart=build_score_chart({summary.title: summary.histogram for summary in rounds}),
        pseudo_figures=[build_example_figures(summary.examples) for summary in rounds],
        **(_describe_evaluations(models, delivered) if models else {}),
    )


def _describe_evaluations(models: Mapping[str, CocoEvaluation], delivered: str) -> dict[str, Any]:
    evaluation = models[delivered]
    ground_truth, detections = evaluation.ground_truth, evaluation.detections
    threshold = evaluation.operating_point["threshold"]
    kept = detections.select_boxes(detections.confidences >= threshold)
    pairs, is_background = BoxPairs.match(ground_truth, kept), np.diff(ground_truth.offsets) == 0
    return {
        "point": evaluation.operating_point,
        "background_count": int(is_background.sum()),
        "false_alarm_count": int((is_background & (np.diff(kept.offsets) > 0)).sum()),
        "error_names": _ERROR_TYPE_NAMES,
        "errors": {name: model.compute_error_impacts() for name, model in models.items()},
        "curves": _build_precision_charts(models, delivered),
        "confusion": build_confusion_matrix(pairs),
        "error_figures": build_error_figures(pairs),
        "figures": _build_detection_figures(evaluation, threshold),
    }


def _build_precision_charts(models: Mapping[str, CocoEvaluation], delivered: str) -> list[Chart]:
    def build_chart(title: str, curves: Mapping[str, list[float]]) -> Chart:
        series = [Series(name, range(101), curve) for name, curve in curves.items()]
        return Chart(title, "Recall, %", "Precision, %", series, _PERCENT_TICKS, y_max=100)

    evaluation = models[delivered]
    counts = evaluation.ground_truth.count_boxes_by_class()
    frequent_labels = np.argsort(-counts, kind="stable")[:_MAX_CLASS_CURVES]
    classes = evaluation.ground_truth.classes
    by_class = {
        classes[k]: evaluation.get_precision_curve(label=k) for k in frequent_labels if counts[k]
    }
    iou_50 = {name: model.get_precision_curve() for name, model in models.items()}
    iou_75 = {name: model.get_precision_curve(strict=True) for name, model in models.items()}
    class_chart = build_chart(f"Most frequent classes at IoU 0.5: {delivered}", by_class)
    return [build_chart("At IoU 0.5", iou_50), build_chart("At IoU 0.75", iou_75), class_chart]


def _build_detection_figures(evaluation: CocoEvaluation, min_score: float) -> list[Figure]:
    ground_truth, detections = evaluation.ground_truth, evaluation.detections
    indices = sample_indices(len(ground_truth), _FIGURE_COUNT / len(ground_truth), 0)
    overlays = {
        index: build_overlays(ground_truth, index, dashed=True)
        + build_overlays(detections, index, min_score=min_score)
        for index in indices.tolist()
    }
    return build_figures(ground_truth, overlays)


def build_example_figures(examples: DetectionDataset) -> list[Figure]:
    overlays = {index: build_overlays(examples, index) for index in range(len(examples))}
    return build_figures(examples, overlays)


def build_score_chart(histograms: Mapping[str, np.ndarray]) -> Chart:
    series = [
        Series(name, ((np.arange(len(counts)) + 0.5) / len(counts)).tolist(), counts.tolist())
        for name, counts in histograms.items()
    ]
    ticks = {n / 5: f"{n / 5:g}" for n in range(6)}
    return Chart("Boxes by score", "Score", "Boxes", series, ticks)
