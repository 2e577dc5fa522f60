"""MaskCon (Feng and Patras 2023), with MoCo, SupCon, Grafit and CoIns as its special cases."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from selftrain_det.config import Config
from selftrain_det.data.classification import ClassificationDataset
from selftrain_det.data.loader import Stream
from selftrain_det.engine.training_module import ModelEma
from selftrain_det.pretraining.base import UNLABELED, Pretraining
from selftrain_det.pretraining.losses import compute_similarity, l2_normalize, upcast
from selftrain_det.pretraining.network import Network, build_projection_head
from selftrain_det.pretraining.queue import Queue
from selftrain_det.structures.samples import Batches, Losses, ViewSample

_STRONG, _WEAK = 0, 1


def compute_soft_targets(
    keys: Tensor, queue: Tensor, same_class: Tensor, weight: float, temperature: float
) -> Tensor:
    """Return (N, 1 + K) target distributions over each query's positive key and the queue.

    The nearest queue entry of the same class has the same weight as the positive key.

    Args:
        keys: Normalized key embeddings, (N, D).
        queue: Normalized queue embeddings, (K, D).
        same_class: Whether a key and a queue entry have the same coarse label, (N, K).
        weight: The interpolation weight, from instance discrimination (0) to soft targets (1).
        temperature: The divisor of the affinities; infinity weights a class uniformly.
    """
    affinity = (compute_similarity(keys, queue) / temperature).masked_fill(~same_class, -torch.inf)
    relations = (affinity - affinity.amax(dim=1, keepdim=True)).exp().where(same_class, 0)
    targets = weight * F.normalize(F.pad(relations, (1, 0), value=1), p=1, dim=1)
    targets[:, 0] += 1 - weight
    return targets


class MaskCon(Pretraining):
    def __init__(self, cfg: Config, images: ClassificationDataset) -> None:
        network, settings = Network(cfg), cfg.PRETRAIN
        head_sizes = network.width, settings.HIDDEN, settings.EMBEDDING
        network.projector = build_projection_head(*head_sizes)
        if settings.MASKCON.MODE == "coins":
            network.classifier = nn.Linear(network.width, max(len(images.classes), 1))
        super().__init__(network, cfg, images)
        self.momentum = ModelEma(network)
        self.queue = Queue(settings.QUEUE, settings.EMBEDDING, 1)

    def streams(self) -> dict[str, Stream[ViewSample]]:
        if self.settings.MASKCON.WEIGHT:
            return super().streams()
        return {UNLABELED: self.stream(self.images, UNLABELED)}

    def initialize_state(self, batches: Iterator[Batches[ViewSample]]) -> None:
        while not self.queue.is_full:
            (samples,) = next(batches).values()
            labels = self.model.collate_labels(samples)
            self.queue.push(self._compute_keys(samples), labels[:, None])

    def prepare(self, batches: Batches[ViewSample], step: int) -> Batches[ViewSample]:
        self.momentum.update(self.model, self.settings.MOMENTUM, buffers=False)
        return batches

    def _compute_keys(self, samples: Sequence[ViewSample]) -> Tensor:
        network = self.momentum.model
        return l2_normalize(network.projector(network(network.images(samples, _WEAK))))

    def forward(self, batches: Batches[ViewSample]) -> Losses:
        network, (samples,) = self.model, batches.values()
        features = network(network.images(samples, _STRONG))
        logits = upcast(network.classifier(features)) if network.classifier else None
        queries = l2_normalize(network.projector(features))
        labels = network.collate_labels(samples)
        return self.compute_losses(queries, self._compute_keys(samples), labels, logits)

    def compute_losses(
        self, queries: Tensor, keys: Tensor, labels: Tensor, logits: Tensor | None
    ) -> Losses:
        settings, (queue, queue_labels) = self.settings.MASKCON, self.queue.read()
        self.queue.push(keys, labels[:, None])
        positives = (queries * keys).sum(dim=1, keepdim=True)
        similarities = torch.cat([positives, compute_similarity(queries, queue)], 1)
        similarities = similarities / self.settings.TEMPERATURE
        if logits is not None:
            class_loss = settings.WEIGHT * F.cross_entropy(logits, labels)
            moco_loss = F.cross_entropy(similarities, torch.zeros_like(labels))
            return {"loss_cls": class_loss, "loss_moco": (1 - settings.WEIGHT) * moco_loss}
        temperature = settings.AFFINITY_TEMPERATURE if settings.MODE == "maskcon" else torch.inf
        same_class = labels[:, None] == queue_labels.T
        targets = compute_soft_targets(keys, queue, same_class, settings.WEIGHT, temperature)
        return {"loss_contrastive": F.cross_entropy(similarities, targets)}
