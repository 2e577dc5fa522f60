"""Out-of-fold detections of a candidate teacher, and the choices that follow from them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import isotonic_regression

from selftrain_det.checkpoint.model_file import SavedModel
from selftrain_det.config import Config
from selftrain_det.engine.hooks import ProgressHook
from selftrain_det.engine.predictor import detect_dataset
from selftrain_det.engine.stage import build_trainer
from selftrain_det.evaluation.coco import CocoEvaluation
from selftrain_det.evaluation.detector import fuse_datasets
from selftrain_det.evaluation.matching import match_detections
from selftrain_det.structures.dataset import DetectionDataset
from selftrain_det.utils.progress import track_progress

FOLD_COUNT = 3
_MEMBER_WEIGHTS = 0.25, 0.5, 1.0
# A further member costs latency, so it must add this much AP, and have this fraction of the best's.
_MIN_GAIN, _MIN_RELATIVE_AP = 0.5, 0.3
# A pseudo box's weight rises from 0 to 1 between these precisions.
_MIN_PRECISION, _FULL_PRECISION = 0.15, 0.9
# A label store keeps no lower score by default.
_MIN_THRESHOLD = 0.05


def train_in_memory(cfg: Config, images: DetectionDataset, title: str) -> SavedModel:
    """With no checkpoint."""
    trainer, detector = build_trainer(cfg, images)
    if trainer.has_trainable_weights:
        with track_progress(title, cfg.SOLVER.MAX_ITER) as advance:
            trainer.register_hooks([ProgressHook(advance)])
            trainer.run()
    return SavedModel.from_detector(detector, cfg, images)


@dataclass(frozen=True)
class Folds:
    labeled: DetectionDataset
    indices: np.ndarray
    """The images that are cross-validated. The one at position n is in fold n % FOLD_COUNT."""

    def get_held_out(self, fold: int) -> np.ndarray:
        return self.indices[fold::FOLD_COUNT]

    def train(self, cfg: Config, training_indices: np.ndarray, title: str) -> SavedModel:
        return train_in_memory(cfg, self.labeled.take(training_indices), title)

    def detect(self, models: Sequence[SavedModel], title: str) -> DetectionDataset:
        """Model n's detections in fold n, in one dataset with all of the labeled images."""
        rows = []
        for fold, model in enumerate(models):
            held_out = self.get_held_out(fold)
            result = detect_dataset(model, self.labeled.take(held_out), title)
            rows.append(
                (held_out[result.image_indices], result.boxes, result.labels, result.scores)
            )
        images, boxes, labels, scores = map(np.concatenate, zip(*rows, strict=True))
        return self.labeled.replace_boxes(images, boxes, labels, scores)


@dataclass(frozen=True)
class OutOfFoldScorer:
    """Compares candidates on the images with these `indices`, which none of them trained on."""

    labeled: DetectionDataset
    indices: np.ndarray
    detections: Mapping[str, DetectionDataset]

    def compute_ap(self, weights: Mapping[str, float]) -> float:
        """The AP of the ensemble with these weights, by name."""
        return CocoEvaluation(self.labeled.take(self.indices), self._fuse(weights)).ap

    def select_weights(self) -> dict[str, float]:
        """Start from the best candidate, and add each other one that improves the ensemble."""
        aps = {name: self.compute_ap({name: 1}) for name in self.detections}
        best, *others = sorted(aps, key=lambda name: -aps[name])
        weights, ap = {best: 1.0}, aps[best]
        for name in others:
            if aps[name] >= _MIN_RELATIVE_AP * aps[best]:
                options = {w: self.compute_ap(weights | {name: w}) for w in _MEMBER_WEIGHTS}
                weight = max(options, key=options.__getitem__)
                if options[weight] >= ap + _MIN_GAIN:
                    weights[name], ap = weight, options[weight]
        return weights

    def select_thresholds(self, weights: Mapping[str, float]) -> tuple[float, float] | None:
        """The scores at which the ensemble's precision reaches its two limits, at 0.5 IoU."""
        ground_truth, detections = self.labeled.take(self.indices), self._fuse(weights)
        matches = match_detections(ground_truth, detections, ground_truth.compute_detection_limit())
        is_scored = ~matches.ignored[0]
        scores = detections.confidences[matches.rows][is_scored]
        if not (is_correct := matches.true_positive[0][is_scored]).any():
            return None
        order = scores.argsort()
        precisions = isotonic_regression(is_correct[order].astype(float)).x
        positions = np.searchsorted(precisions, (_MIN_PRECISION, _FULL_PRECISION))
        low, high = scores[order][positions.clip(max=len(order) - 1)].round(2).tolist()
        low = min(max(low, _MIN_THRESHOLD), 0.5)
        return low, max(high, 2 * low)

    def _fuse(self, weights: Mapping[str, float]) -> DetectionDataset:
        sources = [self.detections[name].take(self.indices) for name in weights]
        limit = self.labeled.compute_detection_limit()
        return fuse_datasets(sources, list(weights.values()), limit)
