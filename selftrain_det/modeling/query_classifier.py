"""A linear classifier of a hub detector's queries, which L-BFGS fits to a few labeled images."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# L2 penalties on the weights of one class, on those that all share, and on the spread of biases.
_CLASS_PENALTY, _SHARED_PENALTY, _BIAS_PENALTY = 1.0, 1.0, 0.1
# The norm that each of the three feature vectors is scaled to. The decoder's state overfits first.
_FEATURE_NORMS = 2.0, 4.0, 4.0
_ITERATION_COUNT, _PRIOR_LOGIT, _MIN_OBJECT_TARGET = 60, -4.0, 0.2


class QueryFeatures(NamedTuple):
    """One row for each query."""

    states: Tensor
    regions: Tensor
    """The ViT's tokens, pooled over the query's box."""
    surroundings: Tensor
    """Those around the box."""
    probabilities: Tensor


class QueryClassifier(nn.Module):
    """Scores a query by its features, and by the source classes that coincide with each class."""

    class_map: Tensor
    mean: Tensor
    scale: Tensor

    def __init__(self, state_size: int, token_size: int, source_count: int, count: int) -> None:
        super().__init__()
        self.sizes = state_size, token_size, token_size
        self.register_buffer("class_map", torch.zeros(source_count, count))
        self.register_buffer("mean", torch.zeros(sum(self.sizes)))
        self.register_buffer("scale", torch.ones(sum(self.sizes)))
        self.class_weight = nn.Parameter(torch.zeros(sum(self.sizes), count))
        self.class_bias = nn.Parameter(torch.full((count,), _PRIOR_LOGIT))
        self.shared_weight = nn.Parameter(torch.zeros(sum(self.sizes), 1))
        self.cue_weight = nn.Parameter(torch.zeros(4))

    def forward(self, features: QueryFeatures) -> Tensor:
        """Q x C logits."""
        return self._compute_logits(*self._prepare(features))

    def _prepare(self, features: QueryFeatures) -> tuple[Tensor, Tensor, Tensor]:
        """Standardized vectors, the mapped source classes' logits, and three cues of objectness."""
        probabilities = features.probabilities
        similarity = F.cosine_similarity(features.regions, features.surroundings)
        cues = [_squash(probabilities.sum(dim=1)), probabilities.amax(dim=1), 4 * similarity]
        vectors = (_concatenate(features) - self.mean) * self.scale
        return vectors, _squash(probabilities @ self.class_map), torch.stack(cues, dim=1)

    def _compute_logits(self, vectors: Tensor, mapped: Tensor, cues: Tensor) -> Tensor:
        linear = vectors @ (self.class_weight + self.shared_weight) + self.class_bias
        return linear + self.cue_weight[0] * mapped + cues @ self.cue_weight[1:, None]

    @torch.no_grad()
    def fit(self, features: QueryFeatures, targets: Tensor, weights: Tensor) -> None:
        """Start afresh, and fit Q x C `targets`. `weights` holds each query's loss weight."""
        confidences = weights[:, None] * features.probabilities**2
        coincidences = confidences.T @ (targets > _MIN_OBJECT_TARGET).float()
        self.class_map = coincidences / (confidences.sum(dim=0)[:, None] + 0.5)
        vectors, fractions = _concatenate(features), weights / weights.sum()
        self.mean = fractions @ vectors
        variances = (fractions @ (vectors - self.mean) ** 2).split(self.sizes)
        pairs = zip(_FEATURE_NORMS, variances, strict=True)
        self.scale = torch.cat([(n / (x.sum() + 1e-6).sqrt()).expand(len(x)) for n, x in pairs])
        is_trainable = self.class_bias.requires_grad
        for weight in self.requires_grad_().parameters():
            weight.fill_(_PRIOR_LOGIT if weight is self.class_bias else 0)
        inputs = self._prepare(features)
        optimizer = torch.optim.LBFGS(
            self.parameters(),
            max_iter=_ITERATION_COUNT,
            history_size=10,
            line_search_fn="strong_wolfe",
        )

        def compute_loss() -> Tensor:
            optimizer.zero_grad()
            errors = compute_query_loss(self._compute_logits(*inputs), targets, weights)
            penalty = (
                _CLASS_PENALTY * self.class_weight.square().sum()
                + _SHARED_PENALTY * self.shared_weight.square().sum()
                + _BIAS_PENALTY * (self.class_bias - self.class_bias.mean()).square().sum()
            )
            (loss := (errors + penalty) / (targets.sum() + 1)).backward()
            return loss

        optimizer.step(compute_loss)
        self.requires_grad_(is_trainable).zero_grad()


def compute_query_loss(logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, targets, weights[:, None], reduction="sum")


def _concatenate(features: QueryFeatures) -> Tensor:
    contrast = features.regions - features.surroundings
    return torch.cat([features.states, features.regions, contrast], dim=1)


def _squash(probabilities: Tensor) -> Tensor:
    """The logit, bounded and scaled to about the range of the other features."""
    return torch.logit(probabilities.clamp(1e-4, 1 - 1e-4)) / 4
