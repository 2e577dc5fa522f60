"""The student of Zoph et al.: a labeled and a pseudo-labeled half in every batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from selftrain_det.config.schema.selftraining import SelfTrain
from selftrain_det.engine.supervised import LABELED_STREAM, Supervised
from selftrain_det.modeling import Detector
from selftrain_det.structures.samples import Batches, DetectionSample, Losses
from selftrain_det.utils import comm
from selftrain_det.utils.errors import UserError

PSEUDO_STREAM = "pseudo"


@dataclass(frozen=True)
class LossWeights:
    alpha: float = 1.0
    box_weight: float = 1.0
    normalizer_decay: float | None = 0.9997
    """None gives the plain sum L_h + alpha * L_p."""

    @classmethod
    def from_config(cls, settings: SelfTrain) -> Self:
        decay = settings.NORMALIZER_DECAY if settings.NORMALIZE_LOSS else None
        return cls(settings.ALPHA, settings.BOX_LOSS_WEIGHT, decay)


class Student(Supervised):
    """L = (L_h + alpha * (A_h / A_p) * L_p) / (1 + alpha), where A is the running mean of L."""

    loss_levels: Tensor

    def __init__(self, detector: Detector, ema_decay: float, loss_weights: LossWeights) -> None:
        super().__init__(detector, ema_decay)
        self.loss_weights = loss_weights
        # Both start at 0, so that their initial bias cancels in the ratio.
        self.register_buffer("loss_levels", torch.zeros(2, dtype=torch.float64))

    def forward(self, batches: Batches[DetectionSample]) -> Losses:
        labeled = super().forward(batches)
        if self.loss_weights.alpha == 0:
            return labeled
        pseudo = self._scale_box_losses(self.compute_pseudo_losses(batches[PSEUDO_STREAM]))
        labeled_weight, pseudo_weight = self._compute_weights(labeled, pseudo)
        return {f"{LABELED_STREAM}/{name}": x * labeled_weight for name, x in labeled.items()} | {
            f"{PSEUDO_STREAM}/{name}": x * pseudo_weight for name, x in pseudo.items()
        }

    def compute_pseudo_losses(self, samples: Sequence[DetectionSample]) -> Losses:
        return self.model(samples)

    def _scale_box_losses(self, losses: Losses) -> Losses:
        prefixes, weight = self.model.box_loss_names, self.loss_weights.box_weight
        box_losses = {name: x * weight for name, x in losses.items() if name.startswith(prefixes)}
        if weight != 1 and not box_losses:
            raise UserError(
                f"SELFTRAIN.BOX_LOSS_WEIGHT is {weight:g}, but none of the detector's losses "
                f"{list(losses)} starts with its `box_loss_names` {prefixes}. Set the key to 1."
            )
        return losses | box_losses

    @torch.no_grad()
    def _compute_weights(self, *halves: Losses) -> tuple[float, Tensor | float]:
        alpha, decay = self.loss_weights.alpha, self.loss_weights.normalizer_decay
        if decay is None:
            return 1.0, alpha
        totals = comm.all_reduce_mean(torch.stack([sum(half.values()) for half in halves]))  # type: ignore[misc]
        # A non-finite loss must not spread to the other half, or the trainer could not name it.
        self.loss_levels.lerp_(totals.double().nan_to_num(1, 1, 1), 1 - decay)
        ratio = self.loss_levels[0] / self.loss_levels[1].clamp(min=1e-30)
        return 1 / (1 + alpha), alpha * ratio.float() / (1 + alpha)
