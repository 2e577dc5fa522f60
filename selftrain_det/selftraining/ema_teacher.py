"""A student whose moving average labels a weak view of each unlabeled image."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import batched
from pathlib import Path
from typing import cast

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from selftrain_det.config import Config
from selftrain_det.data.mappers import build_training_sample, convert_to_tensor
from selftrain_det.data.mixing import MOSAIC_SIZE, apply_mixup, build_mosaic
from selftrain_det.engine.stage import EarlyStop
from selftrain_det.engine.supervised import LABELED_STREAM
from selftrain_det.engine.training_module import ModelEma
from selftrain_det.modeling import Detector
from selftrain_det.modeling.tta import Tta
from selftrain_det.selftraining.filters import apply_filters, build_filters, get_min_score
from selftrain_det.selftraining.guard import CollapseError, require_no_collapse
from selftrain_det.selftraining.scores import SCORE_BINS, compute_score_histogram
from selftrain_det.selftraining.student import PSEUDO_STREAM, LossWeights, Student
from selftrain_det.selftraining.view_pairs import ViewPair
from selftrain_det.structures.batches import DetectionBatch, get_output_size
from selftrain_det.structures.dataset import DetectionDataset
from selftrain_det.structures.samples import Batches, DetectionSample, ImageSample, Losses
from selftrain_det.utils import comm

# In views: the time constant of the running score histogram, and the period of the guard.
WINDOW_SIZE = 1000
_TEACHER_BATCH_SIZE = 16


class OnlineStudent(Student):
    """Its pseudo stream holds `ViewPair`s, which `prepare` turns into training samples."""

    histogram: Tensor
    images_seen: Tensor
    first_counts: Tensor

    def __init__(
        self, detector: Detector, ema_decay: float, cfg: Config, labeled: DetectionDataset
    ) -> None:
        super().__init__(detector, ema_decay, LossWeights.from_config(cfg.SELFTRAIN))
        self.cfg, self.labeled, class_count = cfg, labeled, len(labeled.classes)
        self.filters, self.tta = build_filters(cfg, labeled), Tta.from_config(cfg)
        self.last_good = ModelEma(detector) if cfg.SELFTRAIN.GUARD else None
        self.register_buffer("histogram", torch.zeros(class_count, SCORE_BINS, dtype=torch.float64))
        self.register_buffer("images_seen", torch.zeros((), dtype=torch.float64))
        self.register_buffer("first_counts", torch.zeros(class_count, dtype=torch.float64))

    def prepare(self, batches: Batches[DetectionSample], step: int) -> Batches[DetectionSample]:
        pairs = cast(Sequence[ViewPair], batches[PSEUDO_STREAM])
        labels = self.label_views(pairs)
        self._check_for_collapse(step, len(pairs) * comm.get_world_size())
        samples, settings = [], self.cfg.INPUT
        for index, pair in enumerate(pairs):
            image = pair.annotate_strong_view(labels.get_detections(index))
            samples.append(
                build_training_sample(image, labels, index, settings.MIN_VISIBILITY, pair.seed)
            )
        batches = batches | {PSEUDO_STREAM: self._mix_samples(samples)}
        return raise_pseudo_normalizer(super().prepare(batches, step))

    def compute_pseudo_losses(self, samples: Sequence[DetectionSample]) -> Losses:
        """Strong views leave batch norm's running statistics alone: the teacher sees weak ones."""
        momenta = {x: x.momentum for x in self.model.modules() if isinstance(x, _BatchNorm)}
        for layer in momenta:
            layer.momentum = 0
        try:
            return self.model(samples)
        finally:
            for layer, momentum in momenta.items():
                layer.momentum = momentum

    def _mix_samples(self, samples: list[DetectionSample]) -> list[DetectionSample]:
        """Partners come from the batch, since a new view would cost a pass of the teacher."""
        distortions = self.cfg.SELFTRAIN.STRONG_VIEW
        probability = 1 if "mixup" in distortions else self.cfg.INPUT.MIXUP
        mixed = [
            apply_mixup(sample, samples[index - 1])
            if sample["seed"] < probability * 2**31
            else sample
            for index, sample in enumerate(samples)
        ]
        groups = batched(samples, MOSAIC_SIZE) if "mosaic" in distortions else ()
        return [*mixed, *map(build_mosaic, groups)]

    def label_views(self, pairs: Sequence[ViewPair]) -> DetectionDataset:
        """The teacher's filtered boxes in the weak views. Updates the running histogram."""
        samples: list[ImageSample] = [{"image": convert_to_tensor(x.weak.image)} for x in pairs]
        results, min_score = [], get_min_score(self.filters)
        for batch in batched(samples, _TEACHER_BATCH_SIZE):
            sizes = list(map(get_output_size, batch))
            detections = self.tta.predict(self.result, batch)
            results += detections.select(detections.scores >= min_score).copy_to_host(sizes)
        decay = (1 - 1 / WINDOW_SIZE) ** (len(pairs) * comm.get_world_size())
        image_count = comm.all_reduce_sum(torch.tensor(sum(x.area_fraction for x in pairs)))
        self.images_seen.mul_(decay).add_(image_count.to(self.images_seen))
        history = self.histogram * decay

        def update_statistics(labels: DetectionDataset, scores: np.ndarray) -> np.ndarray:
            counts = comm.all_reduce_sum(torch.from_numpy(compute_score_histogram(labels, scores)))
            self.histogram.copy_(history + counts.to(history))
            return (self.histogram / self.images_seen).cpu().numpy()

        names = pa.array([""] * len(pairs))
        labels = DetectionDataset.from_detections(Path(), names, results, self.labeled)
        return apply_filters(self.filters, labels, update_statistics)

    def _check_for_collapse(self, step: int, views_per_step: int) -> None:
        period = max(1, WINDOW_SIZE // views_per_step)
        if self.last_good is None or (step + 1) % period:
            return
        first_bin = int(self.cfg.SELFTRAIN.THRESHOLD * SCORE_BINS)
        per_image = self.histogram[:, first_bin:].sum(dim=1) / self.images_seen
        if step + 1 == period:
            self.first_counts.copy_(per_image)
        try:
            require_no_collapse(per_image.cpu().numpy(), self.first_counts.cpu().numpy())
        except CollapseError as error:
            raise EarlyStop(str(error), self.last_good.model) from error
        self.last_good.update(self.result, 0.0)

    def get_ema_decay(self, step: int) -> float:
        """No warm-up, since the initialization is a trained teacher."""
        return self.ema_decay


def raise_pseudo_normalizer(batches: Batches[DetectionSample]) -> Batches[DetectionSample]:
    """To the labeled batch's. Divided by its own few positives, the background loss would lower
    every score, and leave fewer pseudo boxes still."""
    pseudo, labeled = batches[PSEUDO_STREAM], batches.get(LABELED_STREAM)
    if not (isinstance(pseudo, DetectionBatch) and isinstance(labeled, DetectionBatch)):
        return batches
    normalizer = torch.maximum(*map(torch.as_tensor, (pseudo.normalizer, labeled.normalizer)))
    return batches | {PSEUDO_STREAM: replace(pseudo, normalizer=normalizer)}
