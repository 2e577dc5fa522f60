"""Selects a run's best model, and writes it with the results and the report."""

import os
from pathlib import Path

import numpy as np

from selftrain_det.checkpoint.model_file import SavedModel
from selftrain_det.data.validation import ValidatedData
from selftrain_det.evaluation.detector import measure_latency
from selftrain_det.report.detection import ModelFacts, RunFacts, write_detection_report
from selftrain_det.selftraining.pipeline import SelfTrainingResult
from selftrain_det.selftraining.suggestions import write_suggestions
from selftrain_det.structures.dataset import DetectionDataset
from selftrain_det.structures.results import TrainingResults, Verdict
from selftrain_det.utils.file_io import write_json
from selftrain_det.utils.run_files import LATENCY_FILE, MODEL_FILE, REPORT_FILE, RESULTS_FILE

# Of models with equal AP, or without validation data, the first is delivered.
_PREFERENCE = ("student_ensemble", "student", "control", "teacher", "supervised")
_REPORT_ORDER = ("teacher", "student", "control")
_LATENCY_IMAGE_COUNT = 2


def deliver_best_model(
    directory: Path, result: SelfTrainingResult, verdict: Verdict | None, data: ValidatedData
) -> None:
    models, evaluations = result.models.models, result.models.evaluations
    models = {name: models[name] for name in (*_REPORT_ORDER, *models) if name in models}
    evaluations = {name: evaluations[name] for name in models if evaluations}
    names = [name for name in _PREFERENCE if name in models] + list(models)
    # A given teacher may lack the masks that the run was asked for.
    names = [name for name in names if models[name].cfg.MODEL.MASK_ON] or names
    delivered = max(names, key=lambda name: evaluations[name].ap if evaluations else 0)
    latencies = _measure_latencies(models, data.validation or data.labeled)
    write_json(directory / LATENCY_FILE, latencies)
    if (model := models[delivered]).path != (directory / MODEL_FILE).absolute():
        model.write(directory)
    label_next = []
    if data.unlabeled:
        sources = data.labeled, data.unlabeled, result.pseudo_labels
        label_next = write_suggestions(directory, model, latencies[delivered] / 1000, *sources)
    results: TrainingResults = {
        "models": {x: evaluations[x].as_json() if evaluations else {} for x in models},
        "delivered": delivered,
        "verdict": verdict,
        "notes": result.notes,
    }
    facts = {
        name: ModelFacts(
            latencies[name],
            model.path.stat().st_size / 1e6,
            os.path.relpath(model.path.parent, directory),
            model.path.parent if result.models.was_trained_here(model) else None,
        )
        for name, model in models.items()
    }
    has_background = bool((np.diff(data.labeled.offsets) == 0).any())
    run = RunFacts(facts, verdict, result.rounds, label_next, has_background, bool(data.unlabeled))
    write_detection_report(directory / REPORT_FILE, evaluations, delivered, result.notes, run)
    summary: dict[str, object] = {}
    if evaluation := evaluations.get(delivered):
        summary = {**evaluation.metrics, "operating_point": evaluation.operating_point}
        summary |= {key: x for key, x in results["models"][delivered].items() if key == "segm"}
    write_json(directory / RESULTS_FILE, {**summary, **results})


def _measure_latencies(models: dict[str, SavedModel], images: DetectionDataset) -> dict[str, float]:
    """Milliseconds for each model. Those with one architecture and size share a measurement."""
    paths = [images.get_path(index % len(images)) for index in range(_LATENCY_IMAGE_COUNT)]
    keys = {
        name: (model.cfg.INPUT.MAX_SIZE_TEST, *((k, x.shape) for k, x in model.weights.items()))
        for name, model in models.items()
    }
    representatives = {key: models[name] for name, key in keys.items()}
    seconds = {key: measure_latency(model, paths) for key, model in representatives.items()}
    return {name: round(1000 * seconds[key], 1) for name, key in keys.items()}
