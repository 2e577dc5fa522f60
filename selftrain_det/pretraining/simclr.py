"""SimCLR (Chen et al. 2020) and SupCon (Khosla et al. 2020)."""

import torch
from torch import nn

from selftrain_det.config import Config
from selftrain_det.data.classification import ClassificationDataset
from selftrain_det.data.loader import Stream
from selftrain_det.pretraining.base import UNLABELED, Pretraining
from selftrain_det.pretraining.losses import compute_contrastive_loss, l2_normalize
from selftrain_det.pretraining.network import Network, build_projection_head
from selftrain_det.structures.samples import Batches, Losses, ViewSample
from selftrain_det.utils import comm


class SimCLR(Pretraining):
    """Contrastive learning with negatives gathered from all ranks."""

    def __init__(self, cfg: Config, images: ClassificationDataset) -> None:
        network, settings = Network(cfg), cfg.PRETRAIN
        head_sizes = network.width, settings.HIDDEN, settings.EMBEDDING
        network.projector = build_projection_head(*head_sizes, batch_norm=not settings.SUPCON)
        if not settings.SUPCON:
            network.projector.append(nn.BatchNorm1d(settings.EMBEDDING))
        super().__init__(network, cfg, images)

    def streams(self) -> dict[str, Stream[ViewSample]]:
        if self.settings.SUPCON:
            return super().streams()
        return {UNLABELED: self.stream(self.images, UNLABELED)}

    def forward(self, batches: Batches[ViewSample]) -> Losses:
        network, (samples,) = self.model, batches.values()
        views = l2_normalize(network.projector(network(network.images(samples, 0, 1)))).chunk(2)
        embeddings = torch.cat([comm.all_gather_rows(view) for view in views])
        temperature = self.settings.TEMPERATURE
        if self.settings.SUPCON:
            labels = comm.all_gather_rows(network.collate_labels(samples))
            return {"loss_supcon": compute_contrastive_loss(embeddings, temperature, labels)}
        # The published learning rates assume the sum of the two directions' means.
        return {"loss_simclr": 2 * compute_contrastive_loss(embeddings, temperature)}
