"""CoMatch (Li, Xiong and Hoi 2021), with FixMatch as its special case."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from selftrain_det.config import Config
from selftrain_det.data.classification import ClassificationDataset
from selftrain_det.data.loader import Stream
from selftrain_det.engine.training_module import ModelEma
from selftrain_det.pretraining.base import LABELED, UNLABELED, Pretraining
from selftrain_det.pretraining.losses import compute_similarity, l2_normalize, upcast
from selftrain_det.pretraining.network import Network, build_projection_head
from selftrain_det.pretraining.queue import Queue
from selftrain_det.structures.batches import collate_views
from selftrain_det.structures.samples import Batches, Losses, ViewSample
from selftrain_det.utils import comm


class NetworkOutput(NamedTuple):
    logits: Tensor
    embeddings: Tensor


def build_pseudo_label_graph(targets: Tensor, other_targets: Tensor, threshold: float) -> Tensor:
    """Return the thresholded similarity graph (N, M), with self-loops and rows that sum to 1.

    Args:
        targets: The batch's class probabilities, (N, C).
        other_targets: Class probabilities (M, C), whose first N rows are `targets`.
        threshold: The minimum similarity of an edge.
    """
    graph = compute_similarity(targets, other_targets).fill_diagonal_(1)
    return F.normalize(graph * (graph >= threshold), p=1, dim=1)


class CoMatch(Pretraining):
    """Takes three views: weak, strong for the classifier, and strong for the graph loss."""

    view_count = 3

    def __init__(self, cfg: Config, images: ClassificationDataset) -> None:
        network, settings, class_count = Network(cfg), cfg.PRETRAIN, max(len(images.classes), 1)
        network.classifier = nn.Linear(network.width, class_count)
        head_sizes = network.width, settings.HIDDEN, settings.EMBEDDING
        network.projector = build_projection_head(*head_sizes)
        super().__init__(network, cfg, images)
        self.options = settings.COMATCH
        history_length = max(self.options.ALIGNMENT, 1) * comm.get_world_size()
        self.recent_means = Queue(history_length, class_count)
        self.memory = Queue(settings.QUEUE, settings.EMBEDDING, class_count)
        self.momentum = ModelEma(network) if settings.MOMENTUM else None
        self.queue = Queue(settings.QUEUE, *self.memory.widths) if settings.MOMENTUM else None
        unlabeled_batch_size = cfg.SOLVER.IMS_PER_BATCH * settings.UNLABELED_RATIO
        self._steps_per_epoch = max(1, int(len(images.select_unlabeled()) / unlabeled_batch_size))
        self.epoch = 0

    def streams(self) -> dict[str, Stream[ViewSample]]:
        views, ratio = slice(3 if self.options.GRAPH_WEIGHT else 2), self.settings.UNLABELED_RATIO
        return {
            LABELED: self.stream(self.images.select_labeled(), LABELED, views=slice(1)),
            UNLABELED: self.stream(
                self.images.select_unlabeled(), UNLABELED, ratio=ratio, views=views
            ),
        }

    def prepare(self, batches: Batches[ViewSample], step: int) -> Batches[ViewSample]:
        self.epoch = step // self._steps_per_epoch
        if self.momentum is not None:
            decay = self.settings.MOMENTUM if self.epoch else min(self.settings.MOMENTUM, 0.99)
            self.momentum.update(self.model, decay, buffers=False)
        return batches

    def forward(self, batches: Batches[ViewSample]) -> Losses:
        network, unlabeled = self.model, batches[UNLABELED]
        images = network.images(batches[LABELED], 0)
        views = range(collate_views(unlabeled).pixels.shape[1])
        weak, strong, *graph = (network.images(unlabeled, view) for view in views)
        if self.momentum is None:
            labeled, student, *others = _forward_jointly(network, images, strong, weak, *graph)
            memory = labeled
        else:
            labeled, student = _forward_jointly(network, images, strong)
            memory, *others = _forward_jointly(self.momentum.model, images, weak, *graph)
        labels = network.collate_labels(batches[LABELED])
        targets = self.compute_pseudo_labels(others[0], memory.embeddings, labels)
        return self.compute_losses(labeled.logits, labels, targets, student, others[-1].embeddings)

    @torch.no_grad()
    def compute_pseudo_labels(
        self, weak: NetworkOutput, labeled_embeddings: Tensor, labels: Tensor
    ) -> Tensor:
        """Return (N, C) targets: distribution alignment, memory smoothing, then a memory update."""
        aligned = weak.logits.softmax(dim=1)
        if self.options.ALIGNMENT:
            self.recent_means.push(aligned.mean(dim=0, keepdim=True))
            aligned = F.normalize(aligned / self.recent_means.read()[0].mean(dim=0), p=1, dim=1)
        targets, (embeddings, probabilities) = aligned, self.memory.read()
        if self.memory.is_full if self.momentum is None else self.epoch > 0:
            logits = compute_similarity(weak.embeddings, embeddings) / self.settings.TEMPERATURE
            smoothed = compute_similarity(logits.softmax(dim=1), probabilities.T)
            targets = torch.lerp(smoothed, aligned, self.options.ALPHA)
        one_hot_labels = F.one_hot(labels, aligned.shape[1])
        batch_embeddings = torch.cat([weak.embeddings, labeled_embeddings])
        self.memory.push(batch_embeddings, torch.cat([aligned, one_hot_labels]))
        return targets

    def compute_losses(
        self,
        labeled_logits: Tensor,
        labels: Tensor,
        targets: Tensor,
        strong_output: NetworkOutput,
        graph_embeddings: Tensor,
    ) -> Losses:
        confidence, hard_labels = targets.max(dim=1)
        class_targets = hard_labels if self.options.HARD_LABELS else targets
        cross_entropy = F.cross_entropy(strong_output.logits, class_targets, reduction="none")
        losses = {"loss_cls": F.cross_entropy(labeled_logits, labels)}
        masked_loss = (cross_entropy * (confidence >= self.options.THRESHOLD)).mean()
        losses["loss_unlabeled"] = self.options.UNLABELED_WEIGHT * masked_loss
        if not (weight := self.options.GRAPH_WEIGHT):
            return losses
        other_embeddings, other_targets = graph_embeddings, targets
        if self.queue is not None:
            queued_embeddings, queued_targets = self.queue.read()
            self.queue.push(graph_embeddings, targets)
            other_embeddings = torch.cat([graph_embeddings, queued_embeddings])
            other_targets = torch.cat([targets, queued_targets])
            weight = min(self.epoch + 1, weight)
        graph = build_pseudo_label_graph(targets, other_targets, self.options.GRAPH_THRESHOLD)
        similarity = compute_similarity(strong_output.embeddings, other_embeddings)
        log_probabilities = ((similarity / self.settings.TEMPERATURE).softmax(dim=1) + 1e-7).log()
        return losses | {"loss_graph": -weight * (graph * log_probabilities).sum(dim=1).mean()}


def _forward_jointly(network: Network, *batches: Tensor) -> list[NetworkOutput]:
    """Run the batches in one forward pass, so that they share batch-norm statistics."""
    features, sizes = network(torch.cat(batches)), [len(batch) for batch in batches]
    logits = upcast(network.classifier(features))
    embeddings = l2_normalize(network.projector(features))
    return list(map(NetworkOutput, logits.split(sizes), embeddings.split(sizes)))
