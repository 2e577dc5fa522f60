"""Supervised classification, with optional deep supervision and logit distillation."""

from pathlib import Path
from typing import Self

from torch import nn
from torch.nn import functional as F

from selftrain_det.config import Config
from selftrain_det.config.loading import read_model_config
from selftrain_det.data.classification import ClassificationDataset
from selftrain_det.pretraining.auxiliary_heads import AuxiliaryHeads
from selftrain_det.pretraining.base import LABELED, Pretraining
from selftrain_det.pretraining.losses import compute_logit_kd_loss, upcast
from selftrain_det.pretraining.network import Network
from selftrain_det.pretraining.network_file import load_network
from selftrain_det.structures.samples import Batches, Losses, ViewSample
from selftrain_det.utils.run_files import CONFIG_FILE


def build_classifier_network(cfg: Config, class_count: int) -> Network:
    network, settings = Network(cfg), cfg.PRETRAIN
    if settings.METHOD == "cds" or settings.CDS.DEEP_SUPERVISION:
        network.taps = AuxiliaryHeads(network, settings.CDS.HEADS, settings.CDS.PLACEMENT)
    network.classifier = nn.Linear(network.width, max(class_count, 1))
    return network


def load_teacher(cfg: Config, classes: tuple[str, ...]) -> Network | None:
    """Load the frozen network of a supervised or cds run, if set. It uses batch statistics."""
    if not cfg.PRETRAIN.DISTILL.TEACHER:
        return None
    run_directory = Path(cfg.PRETRAIN.DISTILL.TEACHER)
    teacher_cfg = read_model_config(run_directory / CONFIG_FILE)
    teacher_cfg.MODEL.BACKBONE.INIT = "random"
    teacher = build_classifier_network(teacher_cfg, len(classes))
    return load_network(run_directory, teacher, classes).requires_grad_(False)


class Classification(Pretraining):
    view_count = 1

    def __init__(self, cfg: Config, images: ClassificationDataset) -> None:
        class_count = len(images.classes)
        super().__init__(network := build_classifier_network(cfg, class_count), cfg, images)
        heads = network.taps.heads if network.taps else ()
        self.side_classifiers = nn.ModuleList(nn.Linear(network.width, class_count) for _ in heads)
        self.teacher = load_teacher(cfg, images.classes)

    def forward(self, batches: Batches[ViewSample]) -> Losses:
        network, samples = self.model, batches[LABELED]
        images, labels = network.images(samples, 0), network.collate_labels(samples)
        *auxiliary, features = network.taps(network, images) if network.taps else [network(images)]
        logits = upcast(network.classifier(features))
        losses = {"loss_cls": F.cross_entropy(logits, labels)}
        for index, classifier in enumerate(self.side_classifiers):
            loss = F.cross_entropy(upcast(classifier(auxiliary[index])), labels)
            losses[f"loss_head{index}"] = self.settings.CDS.DEEP_SUPERVISION * loss
        if self.teacher is not None:
            teacher_logits = self.teacher.classifier(self.teacher(images))
            temperature = self.settings.DISTILL.TEMPERATURE
            losses["loss_distill"] = compute_logit_kd_loss(logits, teacher_logits, temperature)
        return losses


class Probe(Pretraining):
    """A new classifier on a trained backbone, which is frozen or fine-tuned."""

    view_count = 1

    def __init__(
        self, network: Network, cfg: Config, images: ClassificationDataset, *, frozen: bool
    ) -> None:
        network.projector = network.taps = None
        # Standardized features let one learning rate work for every backbone.
        network.classifier = nn.Sequential(
            nn.BatchNorm1d(network.width, affine=False),
            nn.Linear(network.width, len(images.classes)),
        )
        network.backbone.requires_grad_(not frozen)
        super().__init__(network, cfg, images)
        self.frozen = frozen

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.model.backbone.train(mode and not self.frozen)
        return self

    def forward(self, batches: Batches[ViewSample]) -> Losses:
        network, samples = self.model, batches[LABELED]
        logits = network.classifier(network(network.images(samples, 0)))
        return {"loss_cls": F.cross_entropy(upcast(logits), network.collate_labels(samples))}
