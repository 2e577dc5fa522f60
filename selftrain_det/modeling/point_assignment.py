"""Matches the points of an anchor-free detector to ground-truth boxes, by its predictions."""

import torch
from torch import Tensor

from selftrain_det.layers.box_overlap import compute_areas, compute_pairwise_iou
from selftrain_det.modeling.matching import Targets, gather_targets
from selftrain_det.structures.batches import PaddedSamples

POINT_STRIDE = 8
_BEST_POINT_COUNT = 9
WEIGHT_PER_BOX = 6
"""The sum of the weights of a box's inner points, and about that of its best points."""


@torch.no_grad()
def assign_points(
    points: Tensor, samples: PaddedSamples, scores: Tensor, boxes: Tensor
) -> tuple[Targets, Targets]:
    """Two assignments of P x 2 `points`, which predict N x P x C `scores` and N x P x 4 `boxes`.

    In the first, each object takes the points that predict it best, weighted by their IoUs. In the
    second, it takes all points inside it, weighted toward its center.
    """

    def select_heaviest(weights: Tensor) -> Targets:
        """Each point goes to the box with the highest of N x M x P `weights`."""
        weights, indices = weights.max(dim=1)
        targets = gather_targets(samples, indices, weights > 0)
        return targets._replace(weights=targets.weights * weights)

    # The minimum radius gives a box that is smaller than the stride a point too.
    offsets = _compute_offsets(points, samples.boxes, 0.75 * POINT_STRIDE)
    is_inside = (offsets < 1) & (compute_areas(samples.boxes) > 0)[..., None]
    centrality, ious = (-(offsets**2)).exp() * is_inside, compute_pairwise_iou(samples.boxes, boxes)
    target_scores = scores.mT.gather(1, samples.classes[..., None].expand_as(ious))
    fitness = target_scores.sqrt() * (ious + 0.01) ** 4 * centrality
    best = fitness.topk(min(_BEST_POINT_COUNT, len(points)), dim=2).indices
    is_best = torch.zeros_like(ious).scatter_(2, best, 1) * is_inside
    inner = WEIGHT_PER_BOX * centrality**4 / (centrality**4).sum(2, keepdim=True).clamp(min=1e-6)
    return select_heaviest((ious + 1e-6) * is_best), select_heaviest(inner)


def find_ignored_points(points: Tensor, samples: PaddedSamples) -> Tensor:
    """N x P flags of the points inside an ignore region."""
    return (_compute_offsets(points, samples.ignore_boxes, 1e-6) < 1).any(dim=1)


def _compute_offsets(points: Tensor, boxes: Tensor, min_radius: float) -> Tensor:
    """N x M x P distances from the boxes' centers, which are 1 on their edges."""
    centers = (boxes[..., :2] + boxes[..., 2:]) / 2
    radii = ((boxes[..., 2:] - boxes[..., :2]) / 2).clamp(min=min_radius)
    x, y = ((points[:, n] - centers[..., n, None]).abs() / radii[..., n, None] for n in (0, 1))
    return torch.maximum(x, y)
