"""Averages the boxes of one object: over anchors (box voting) and over TTA views or models."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from selftrain_det.layers.box_neighborhoods import iterate_neighborhoods
from selftrain_det.layers.box_overlap import MAX_PAIRS_PER_CHUNK
from selftrain_det.layers.nms import apply_nms, compute_same_class_iou
from selftrain_det.structures.padded_detections import MaskedDetections, PaddedDetections

SAME_OBJECT_IOU = 0.5
_VOTING_IOU = 0.6


def fuse_detections(
    sources: Sequence[PaddedDetections], weights: Sequence[float] = (), max_count: int | None = None
) -> PaddedDetections:
    """One detection for each object, with the score-weighted mean box and mask, and mean score.

    A source (a TTA view or a model) that misses an object counts with a score of 0. `weights` are
    equal by default. Tracing needs `max_count`, an upper bound of all sources' boxes.
    """
    fractions = [x / sum(weights) for x in weights] or [1 / len(sources)] * len(sources)
    scores = [x.scores.clamp(min=0) * n for x, n in zip(sources, fractions, strict=True)]
    entries = PaddedDetections.concatenate(
        [PaddedDetections(x.boxes, x.scores, x.classes) for x in sources]
    )
    entries = replace(entries, scores=torch.cat(scores, dim=1)).select(entries.is_valid)
    kept = apply_nms(entries, SAME_OBJECT_IOU)
    clusters = _reduce_overlaps(entries, kept, lambda ious, _, x: x[ious.argmax(dim=2)], max_count)
    # Squared, since the better model's edges are best left nearly as they are.
    box_weights = torch.cat([x * n for x, n in zip(scores, fractions, strict=True)], dim=1)
    boxes = entries.boxes.masked_fill(~entries.is_valid[..., None], 0)
    weighted = box_weights[..., None] * F.pad(boxes, (0, 1), value=1)
    sums = torch.zeros_like(F.pad(kept.boxes, (0, 1)))
    sums = sums.scatter_add(1, clusters[..., None].expand(-1, -1, 5), weighted)
    zeros = mean_scores = torch.zeros_like(kept.scores)
    for index in range(len(sources)):
        source_scores = torch.cat([x * float(n == index) for n, x in enumerate(scores)], dim=1)
        mean_scores = mean_scores + zeros.scatter_reduce(1, clusters, source_scores, "amax")
    totals = sums[..., 4:].clamp(min=1e-30)
    fused = PaddedDetections(sums[..., :4] / totals, mean_scores, kept.classes)
    if len(masks := [x.masks for x in sources if isinstance(x, MaskedDetections)]) == len(sources):
        patches = torch.cat(masks, dim=1) * box_weights[..., None, None]
        sums = patches.new_zeros(*mean_scores.shape, *patches.shape[2:])
        sums = sums.scatter_add(1, clusters[..., None, None].expand_as(patches), patches)
        fused = MaskedDetections(**vars(fused), masks=sums / totals[..., None])
    return fused.select(mean_scores > 0).keep_top()


def apply_box_voting(
    detections: PaddedDetections, candidates: PaddedDetections, max_count: int
) -> PaddedDetections:
    """Each detected box as the mean of its class's overlapping candidates, by squared score.

    There are at most `max_count` detections.
    """

    def sum_votes(ious: Tensor, voters: PaddedDetections, _indices: Tensor) -> Tensor:
        weights = (ious > _VOTING_IOU) * voters.scores.clamp(min=0)[:, None] ** 2
        boxes = voters.boxes.masked_fill(~voters.is_valid[..., None], 0)
        # Not a matrix product, which mixed precision would round to whole pixels.
        sums = [(weights * boxes[:, None, :, axis]).sum(dim=2) for axis in range(4)]
        return torch.stack([*sums, weights.sum(dim=2)], dim=2)

    voters = candidates if torch.jit.is_tracing() else candidates.keep_top()
    votes = _reduce_overlaps(detections, voters, sum_votes, max_count)
    totals = votes[..., 4:]
    boxes = torch.where(totals > 0, votes[..., :4] / totals.clamp(min=1e-30), detections.boxes)
    return replace(detections, boxes=boxes)


def _reduce_overlaps(
    entries: PaddedDetections,
    others: PaddedDetections,
    reduce: Callable[[Tensor, PaddedDetections, Tensor], Tensor],
    max_count: int | None,
) -> Tensor:
    """A value for each of `entries`, from its IoUs with some of `others` and their indices.

    Those include every box that it overlaps. Tracing needs `max_count`, a bound of the entries.
    """
    (image_count, count), other_count = entries.scores.shape, others.scores.shape[1]
    device, is_traced = entries.boxes.device, torch.jit.is_tracing()
    if not is_traced and (step := MAX_PAIRS_PER_CHUNK[device.type] // (count * other_count)):
        indices, results = torch.arange(other_count, device=device), []
        for start in range(0, image_count, step):
            first, second = (x.select_images(slice(start, start + step)) for x in (entries, others))
            results.append(reduce(compute_same_class_iou(first, second), second, indices))
        return torch.cat(results)
    results = []
    for image in range(image_count):
        first, second = (x.select_images(slice(image, image + 1)) for x in (entries, others))
        order, values, bound = [], [], max_count if is_traced else None
        for rows, nearby in iterate_neighborhoods(first.boxes[0], second.boxes[0], bound):
            block, neighbors = first.gather(rows[None]), second.gather(nearby[None])
            values.append(reduce(compute_same_class_iou(block, neighbors), neighbors, nearby))
            order.append(rows)
        results.append(torch.cat(values, dim=1)[:, torch.cat(order).argsort()])
    return torch.cat(results)
