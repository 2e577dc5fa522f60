"""Evaluates saved models, and measures their latency."""

import time
from collections.abc import Callable, Sequence
from contextvars import Context
from dataclasses import replace
from pathlib import Path

from selftrain_det.checkpoint.model_file import SavedModel
from selftrain_det.data.mappers import read_for_inference
from selftrain_det.data.tiles import list_tiles
from selftrain_det.engine.predictor import Predictor, detect_dataset
from selftrain_det.evaluation.coco import CocoEvaluation
from selftrain_det.modeling.box_fusion import fuse_detections
from selftrain_det.structures.dataset import DetectionDataset
from selftrain_det.structures.padded_detections import PaddedDetections
from selftrain_det.structures.results import Metrics


def evaluate_model(
    model: SavedModel, ground_truth: DetectionDataset, title: str, threshold: float | None = None
) -> CocoEvaluation:
    return CocoEvaluation(ground_truth, detect_dataset(model, ground_truth, title), threshold)


def build_evaluator(validation: DetectionDataset | None) -> Callable[[SavedModel], Metrics] | None:
    if validation is None:
        return None
    return lambda model: evaluate_model(model, validation, "Validating").metrics


def fuse_datasets(
    sources: Sequence[DetectionDataset], weights: Sequence[float], max_count: int
) -> DetectionDataset:
    """What the ensemble of some models detects, from each one's detections in the same images."""
    members = {source: weight for source, weight in zip(sources, weights, strict=True) if weight}
    first, *others = members
    if not others:
        return first
    results = []
    for index in range(len(first)):
        images = [source.get_detections(index) for source in members]
        fused = fuse_detections(
            list(map(PaddedDetections.from_arrays, images)), list(members.values())
        )
        results += fused.keep_top(max_count).copy_to_host([images[0].size[::-1]])
    fused_dataset = DetectionDataset.from_detections(first.root, first.names, results, first)
    return replace(fused_dataset, image_ids=first.image_ids)


def measure_latency(model: SavedModel, paths: Sequence[Path]) -> float:
    """The median seconds from a file to its detections, with no cached features."""
    predictor, durations = Predictor(model), []
    if model.cfg.INPUT.TILE_SCALE:
        return estimate_tiled_latency(predictor, paths[0])
    for path in paths:
        start_time = time.perf_counter()
        Context().run(predictor, path)  # An empty context has no active cache.
        durations.append(time.perf_counter() - start_time)
    return sorted(durations)[(len(durations) - 1) // 2]


def estimate_tiled_latency(predictor: Predictor, path: Path) -> float:
    """The seconds for a large image, from those for decoding it and for one of its tiles."""
    settings, times = predictor.cfg.INPUT, [time.perf_counter()]
    decoded = read_for_inference(path, settings)
    tiles = list_tiles(decoded.size, settings.MAX_SIZE_TEST, settings.TILE_SCALE)
    for _ in range(2):
        times.append(time.perf_counter())
        predictor.detect_tiles(decoded, tiles[:1])
    return times[1] - times[0] + (len(tiles) + (len(tiles) > 1)) * (time.perf_counter() - times[2])
