"""Bootstrap Your Own Latent (Grill et al. 2020)."""

import math

import torch
from torch import Tensor

from selftrain_det.config import Config
from selftrain_det.data.classification import ClassificationDataset
from selftrain_det.data.loader import Stream
from selftrain_det.engine.training_module import ModelEma
from selftrain_det.pretraining.base import UNLABELED, Pretraining
from selftrain_det.pretraining.losses import l2_normalize
from selftrain_det.pretraining.network import Network, build_projection_head
from selftrain_det.structures.samples import Batches, Losses, ViewSample
from selftrain_det.utils import comm
from selftrain_det.utils.errors import UserError

# The square root of the total variance: 1 for uniform unit embeddings, 0 for identical ones.
_MIN_EMBEDDING_SPREAD = 0.02


def compute_byol_loss(predictions: Tensor, targets: Tensor) -> Tensor:
    """Return the symmetric BYOL loss: each view predicts the other view's target.

    Both arguments have shape (2N, D): N first views, then N second views.
    """
    swapped_targets = l2_normalize(targets).roll(len(targets) // 2, dims=0)
    return 2 * (l2_normalize(predictions) - swapped_targets).square().sum(dim=1).mean()


def compute_target_decay(initial_decay: float, step: int, step_count: int) -> float:
    """Return the target network's EMA decay, on a cosine schedule from `initial_decay` to 1."""
    return 1 - (1 - initial_decay) * (1 + math.cos(math.pi * step / step_count)) / 2


class BYOL(Pretraining):
    spread: Tensor

    def __init__(self, cfg: Config, images: ClassificationDataset) -> None:
        network, head_sizes = Network(cfg), (cfg.PRETRAIN.HIDDEN, cfg.PRETRAIN.EMBEDDING)
        network.projector = build_projection_head(network.width, *head_sizes, batch_norm=True)
        super().__init__(network, cfg, images)
        self.predictor = build_projection_head(head_sizes[1], *head_sizes, batch_norm=True)
        self.target = ModelEma(network)
        self.register_buffer("spread", torch.ones(()))

    def streams(self) -> dict[str, Stream[ViewSample]]:
        return {UNLABELED: self.stream(self.images, UNLABELED)}

    def forward(self, batches: Batches[ViewSample]) -> Losses:
        online, target = self.model, self.target.model
        images = online.images(batches[UNLABELED], 0, 1)
        targets = target.projector(target(images))
        projections = online.projector(online(images))
        local_spread = l2_normalize(projections).var(dim=0).sum().sqrt()
        self.spread.lerp_(comm.all_reduce_mean(local_spread), 0.1)
        return {"loss_byol": compute_byol_loss(self.predictor(projections), targets)}

    def after_update(self, step: int) -> None:
        super().after_update(step)
        decay = compute_target_decay(self.settings.MOMENTUM, step, self.cfg.SOLVER.MAX_ITER)
        self.target.update(self.model, decay, buffers=False)
        if self.spread < _MIN_EMBEDDING_SPREAD:
            raise UserError(
                f"BYOL's embeddings collapsed at step {step} (spread {self.spread:.3f}). "
                "Lower SOLVER.BASE_LR or raise PRETRAIN.MOMENTUM, and check that the images differ."
            )
