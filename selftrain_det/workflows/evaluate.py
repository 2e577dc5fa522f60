"""The `evaluate` command. Evaluating files of detections does not import torch."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from selftrain_det.data.declared_splits import merge_splits
from selftrain_det.data.formats.coco import convert_to_coco_results
from selftrain_det.data.formats.results import read_detections
from selftrain_det.data.labeled import (
    format_issues,
    load_labeled,
    raise_on_fatal_issues,
)
from selftrain_det.evaluation.bootstrap import compare_evaluations
from selftrain_det.evaluation.coco import CocoEvaluation
from selftrain_det.report.detection import write_detection_report
from selftrain_det.report.text import format_comparison, format_metrics_table
from selftrain_det.structures.dataset import DetectionDataset
from selftrain_det.structures.results import EvaluationResults
from selftrain_det.utils.errors import UserError
from selftrain_det.utils.file_io import compute_file_hash, read_json, write_json
from selftrain_det.utils.run_files import REPORT_FILE, RESULTS_FILE, RUN_RECORD_FILE

if TYPE_CHECKING:
    from selftrain_det.checkpoint.model_file import SavedModel

logger = logging.getLogger(__name__)

type Source = SavedModel | Path
"""A model, or a file of its detections."""


def has_masks(source: Source) -> bool:
    if isinstance(source, Path):
        return source.is_file() and b'"segmentation"' in source.read_bytes()
    return source.cfg.MODEL.MASK_ON


def load_ground_truth(
    specs: Sequence[str | Path],
    images: Path | None,
    *,
    open_images: bool = True,
    with_masks: bool = False,
) -> DetectionDataset:
    options = {"open_images": open_images, "with_masks": with_masks}
    loaded = [load_labeled(spec, images, "val", **options) for spec in specs]
    issues = [issue for _, dataset_issues in loaded for issue in dataset_issues]
    raise_on_fatal_issues(issues)
    dataset = merge_splits([dataset for dataset, _ in loaded], issues)
    if not dataset.count_boxes_by_class().any():
        raise UserError(f"{dataset.source} has no usable box, so AP is undefined.")
    if issues:
        logger.warning(format_issues(issues))
    return dataset


def evaluate(
    ground_truth: DetectionDataset, sources: dict[str, Source], output: Path
) -> EvaluationResults:
    """`sources` has a "model", and optionally a "baseline" to compare it with."""
    models = {name: source for name, source in sources.items() if not isinstance(source, Path)}
    evaluations = {
        name: CocoEvaluation(ground_truth, read_detections(source, ground_truth))
        for name, source in sources.items()
        if isinstance(source, Path)
    }
    if not models:
        return _write_outputs(evaluations, sources, output)
    from selftrain_det.engine.runtime import select_device
    from selftrain_det.evaluation.detector import evaluate_model
    from selftrain_det.modeling.derived_config import raise_detection_limit
    from selftrain_det.utils import comm

    for model in models.values():
        model.require_classes_of(ground_truth)
        raise_detection_limit(model.cfg, ground_truth.compute_detection_limit())
    with comm.join_process_group(select_device(model.cfg.MODEL.DEVICE)):
        evaluations |= {
            name: evaluate_model(x, ground_truth, "Detecting", x.cfg.TEST.OPERATING_THRESHOLD)
            for name, x in models.items()
        }
        return comm.run_on_main_process(lambda: _write_outputs(evaluations, sources, output))


def _write_outputs(
    evaluations: dict[str, CocoEvaluation], sources: dict[str, Source], output: Path
) -> EvaluationResults:
    """Only the files of an earlier evaluation are replaced, and never one that is an input."""
    while (previous := _read_previous_results(output)) is None:
        output /= "evaluation"
    results, notes = evaluations["model"].as_json(), []
    written: dict[str, str] = previous.get("detection_files", {})
    if not isinstance(sources["model"], Path):
        inputs = [source.resolve() for source in sources.values() if isinstance(source, Path)]
        paths = (output / f"predictions{f'_{n}' * (n > 1)}.json" for n in count(1))
        path = next(
            path
            for path in paths
            if not path.exists()
            or (written.get(path.name) == compute_file_hash(path) and path.resolve() not in inputs)
        )
        write_json(path, convert_to_coco_results(evaluations["model"].detections), indent=None)
        written = {path.name: compute_file_hash(path)}
        logger.info(f"Detections: {path}")
    results["detection_files"] = written
    if "baseline" in evaluations:
        comparison = compare_evaluations(evaluations["model"], evaluations["baseline"])
        interval = list(comparison.interval) if comparison.interval else None
        results["comparison"] = {"gain": comparison.gain, "interval": interval}
        notes.append(format_comparison(comparison))
    write_json(output / RESULTS_FILE, results)
    write_detection_report(output / REPORT_FILE, evaluations, "model", notes)
    table = format_metrics_table({name: evaluations[name].as_json() for name in sources})
    logger.info("\n".join([table, *notes, f"Report: {output / REPORT_FILE}"]))
    return results


def _read_previous_results(output: Path) -> dict[str, Any] | None:
    """An earlier evaluation's results, or none. None means that another job's files are there."""
    if (output / RUN_RECORD_FILE).exists():
        return None
    if not (output / RESULTS_FILE).exists():
        return None if (output / REPORT_FILE).exists() else {}
    with suppress(ValueError):
        if (
            isinstance(results := read_json(output / RESULTS_FILE), dict)
            and "max_detections" in results
        ):
            return results
    return None
