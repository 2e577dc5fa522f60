"""Contrastive Deep Supervision (Zhang et al. 2022)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from selftrain_det.config import Config
from selftrain_det.data.classification import ClassificationDataset
from selftrain_det.data.loader import Stream
from selftrain_det.pretraining.base import LABELED, UNLABELED, Pretraining
from selftrain_det.pretraining.losses import (
    compute_contrastive_loss,
    compute_embedding_kd_loss,
    compute_logit_kd_loss,
    l2_normalize,
    upcast,
)
from selftrain_det.pretraining.network import Network
from selftrain_det.pretraining.supervised import build_classifier_network, load_teacher
from selftrain_det.structures.samples import Batches, Losses, ViewSample
from selftrain_det.utils.errors import UserError

Outputs = tuple[list[Tensor], Tensor]
"""Each head's normalized embeddings of both views (2N, D), and the first view's logits (N, C)."""


class ContrastiveDeepSupervision(Pretraining):
    """Trains the last layer with cross-entropy and the inner layers with contrastive losses."""

    def __init__(self, cfg: Config, images: ClassificationDataset) -> None:
        super().__init__(network := build_classifier_network(cfg, len(images.classes)), cfg, images)
        self.teacher = teacher = load_teacher(cfg, images.classes)
        self.adapters = nn.ModuleList()
        if teacher is not None:
            if not teacher.taps or len(teacher.taps.heads) != len(network.taps.heads):
                raise UserError(
                    "PRETRAIN.DISTILL.TEACHER must be a cds run with the same PRETRAIN.CDS.HEADS."
                )
            widths = network.width, teacher.width
            for _ in range(self.settings.CDS.HEADS):
                self.adapters.append(
                    nn.Identity() if widths[0] == widths[1] else nn.Linear(*widths)
                )

    def streams(self) -> dict[str, Stream[ViewSample]]:
        streams = super().streams()
        if len(unlabeled := self.images.select_unlabeled()):
            ratio = self.settings.UNLABELED_RATIO
            streams[UNLABELED] = self.stream(unlabeled, UNLABELED, ratio=ratio)
        return streams

    def forward(self, batches: Batches[ViewSample]) -> Losses:
        images = self.model.images(batches[LABELED], 0, 1)
        teacher_outputs = None if self.teacher is None else _compute_outputs(self.teacher, images)
        labels = self.model.collate_labels(batches[LABELED])
        losses = self.compute_losses(_compute_outputs(self.model, images), labels, teacher_outputs)
        if UNLABELED in batches:
            images = self.model.images(batches[UNLABELED], 0, 1)
            embeddings, _ = _compute_outputs(self.model, images)
            losses["loss_unlabeled"] = self._sum_contrastive_losses(embeddings, None)
        return losses

    def compute_losses(
        self, outputs: Outputs, labels: Tensor, teacher_outputs: Outputs | None
    ) -> Losses:
        (embeddings, logits), distill = outputs, self.settings.DISTILL
        losses = {"loss_cls": F.cross_entropy(logits, labels)}
        supcon_labels = labels if self.settings.SUPCON else None
        losses["loss_contrastive"] = self._sum_contrastive_losses(embeddings, supcon_labels)
        if teacher_outputs is not None:
            heads = zip(self.adapters, embeddings, teacher_outputs[0], strict=True)
            distances = [compute_embedding_kd_loss(adapt(x), target) for adapt, x, target in heads]
            losses["loss_embeddings"] = distill.EMBEDDING_WEIGHT * torch.stack(distances).sum()
            _, teacher_logits = teacher_outputs
            losses["loss_distill"] = compute_logit_kd_loss(
                logits, teacher_logits, distill.TEMPERATURE
            )
        return losses

    def _sum_contrastive_losses(self, embeddings: list[Tensor], labels: Tensor | None) -> Tensor:
        temperature = self.settings.TEMPERATURE
        head_losses = [compute_contrastive_loss(head, temperature, labels) for head in embeddings]
        return self.settings.CDS.WEIGHT * torch.stack(head_losses).sum()


def _compute_outputs(network: Network, images: Tensor) -> Outputs:
    features = network.taps(network, images)
    logits = network.classifier(features[-1][: len(images) // 2])
    return [l2_normalize(head) for head in features], upcast(logits)
