"""Overlaps of boxes, with no operator that makes the host wait for a device."""

import torch
from torch import Tensor

MAX_PAIRS_PER_CHUNK = {"cpu": 2**17, "cuda": 2**25}
"""Pairs of boxes: what stays in a CPU's cache, and what a GPU can spare."""
_EPSILON = 1e-7


def compute_areas(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def compute_intersections(boxes: Tensor, others: Tensor) -> Tensor:
    """N x M x 4 and N x K x 4 boxes give N x M x K areas, without gradient."""
    left, top, right, bottom = boxes.split(1, dim=2)
    columns = others.permute(2, 0, 1).contiguous()[:, :, None]
    widths = torch.minimum(right, columns[2]).sub_(torch.maximum(left, columns[0])).clamp_(min=0)
    heights = torch.minimum(bottom, columns[3]).sub_(torch.maximum(top, columns[1])).clamp_(min=0)
    return widths.mul_(heights)


def compute_pairwise_iou(boxes: Tensor, others: Tensor) -> Tensor:
    """Like `compute_intersections`. Empty boxes have an IoU of 0."""
    intersections = compute_intersections(boxes, others)
    areas = compute_areas(boxes).clamp(min=_EPSILON)[:, :, None] + compute_areas(others)[:, None]
    return intersections.div_(areas.sub_(intersections))


def compute_paired_iou(first: Tensor, second: Tensor, generalized: bool = False) -> Tensor:
    """The IoUs, or GIoUs, of corresponding boxes."""
    low, high = torch.minimum(first, second), torch.maximum(first, second)
    overlap = (low[..., 2:] - high[..., :2]).clamp(min=0)
    intersection = overlap[..., 0] * overlap[..., 1]
    union = compute_areas(first) + compute_areas(second) - intersection
    iou = intersection / (union + _EPSILON)
    if not generalized:
        return iou
    hull = (high[..., 2] - low[..., 0]) * (high[..., 3] - low[..., 1])
    return iou - (hull - union) / (hull + _EPSILON)
