"""Supervised training of a detector."""

from selftrain_det.engine.training_module import TrainingModule
from selftrain_det.modeling import Detector
from selftrain_det.structures.samples import Batches, DetectionSample, Losses

LABELED_STREAM = "human"


class Supervised(TrainingModule[Detector, DetectionSample]):
    def prepare(self, batches: Batches[DetectionSample], step: int) -> Batches[DetectionSample]:
        return {name: self.model.build_targets(samples) for name, samples in batches.items()}

    def forward(self, batches: Batches[DetectionSample]) -> Losses:
        return self.model(batches[LABELED_STREAM])
