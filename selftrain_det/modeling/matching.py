"""Anchors by image size, and the matching of anchors or proposals to ground-truth boxes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from detectron2.modeling.anchor_generator import DefaultAnchorGenerator
from detectron2.modeling.matcher import Matcher
from torch import Tensor

from selftrain_det.layers.box_overlap import (
    MAX_PAIRS_PER_CHUNK,
    compute_areas,
    compute_intersections,
    compute_pairwise_iou,
)
from selftrain_det.structures.batches import PaddedSamples, TensorBatch
from selftrain_det.structures.padded_detections import gather_rows

POSITIVE, BACKGROUND, IGNORED = 1, 0, -1
# A candidate with more than this fraction of its area in an ignore region is not background.
_IGNORE_OVERLAP = 0.5
_MAX_CACHED_SIZES = 32
_MIN_BOXES_PER_PASS = 32


class AnchorCache:
    """The anchors of a Detectron2 generator, available before the backbone has run."""

    def __init__(self, generator: DefaultAnchorGenerator) -> None:
        self._generator = generator
        self.per_location: int = generator.num_anchors[0]
        self._cache: dict[tuple[int, int, torch.device], tuple[Tensor, list[int]]] = {}

    def get_for_features(
        self, features: Sequence[Tensor], size: Sequence[int]
    ) -> tuple[Tensor, list[int]]:
        """Like a call, in a form that can be traced."""
        if not torch.jit.is_tracing():
            return self(size, features[0].device)
        levels = [boxes.tensor for boxes in self._generator(features)]
        return torch.cat(levels), [level.shape[0] for level in levels]

    def __call__(self, size: Sequence[int], device: torch.device) -> tuple[Tensor, list[int]]:
        """The A x 4 anchors of a padded (height, width), and their count on each level."""
        height, width = size
        if (key := (height, width, device)) not in self._cache:
            if len(self._cache) >= _MAX_CACHED_SIZES:
                self._cache.clear()
            strides = self._generator.strides
            grids = [torch.empty(-(-height // s), -(-width // s), device="meta") for s in strides]
            levels = [boxes.tensor for boxes in self._generator(grids)]
            self._cache[key] = torch.cat(levels), [len(level) for level in levels]
        return self._cache[key]


@dataclass(frozen=True, eq=False)
class Matches(TensorBatch):
    labels: Tensor
    """N x A values of POSITIVE, BACKGROUND or IGNORED."""
    box_indices: Tensor
    """N x A indices of the box with the highest IoU."""


@dataclass(frozen=True, eq=False)
class SampledMatches(Matches):
    indices: Tensor
    """N x A indices of the sampled candidates. If there are too few, the last are IGNORED."""


class Targets(NamedTuple):
    """For N x A candidates. One that is not positive has a unit box and a weight of 0."""

    boxes: Tensor
    classes: Tensor
    weights: Tensor


def gather_targets(samples: PaddedSamples, indices: Tensor, is_positive: Tensor) -> Targets:
    columns = samples.boxes, samples.classes, samples.weights
    boxes, classes, weights = (gather_rows(column, indices) for column in columns)
    return Targets(replace_by_unit_box(boxes, ~is_positive), classes, weights * is_positive)


def replace_by_unit_box(boxes: Tensor, mask: Tensor) -> Tensor:
    """Keeps the loss of a row with a weight of 0 finite."""
    return torch.where(mask[..., None], torch.arange(4, device=boxes.device) // 2, boxes)


def match_candidates(candidates: Tensor, samples: PaddedSamples, matcher: Matcher) -> Matches:
    """Match N x A x 4 proposals, or 1 x A x 4 anchors, as Detectron2's `Matcher` does."""
    pairs_per_image = max(1, *samples.box_counts) * candidates.shape[1]
    step = max(1, MAX_PAIRS_PER_CHUNK[candidates.device.type] // pairs_per_image)
    chunks = []
    for start in range(0, len(samples), step):
        chunk = candidates if len(candidates) == 1 else candidates[start : start + step]
        chunks.append(_match_chunk(chunk, samples[start : start + step], matcher))
    return Matches(*map(torch.cat, zip(*chunks, strict=True)))


def _match_chunk(
    candidates: Tensor, samples: PaddedSamples, matcher: Matcher
) -> tuple[Tensor, Tensor]:
    best_ious = candidates.new_zeros(len(samples), candidates.shape[1])
    best_boxes, is_best_candidate = best_ious.long(), best_ious.bool()
    # One image with very many boxes is matched in several passes.
    max_pairs = MAX_PAIRS_PER_CHUNK[candidates.device.type]
    step = max(_MIN_BOXES_PER_PASS, max_pairs // candidates.shape[1])
    boxes = samples.boxes[:, : max(samples.box_counts)]
    for start in range(0, boxes.shape[1], step):
        ious = compute_pairwise_iou(boxes[:, start : start + step], candidates)
        values, indices = ious.max(dim=1)
        best_boxes = torch.where(values > best_ious, indices + start, best_boxes)
        best_ious = torch.maximum(values, best_ious)
        if matcher.allow_low_quality_matches:
            # The clamp keeps a box that overlaps no anchor from matching all of them.
            is_best_candidate |= (ious == ious.amax(dim=2, keepdim=True).clamp(min=1e-9)).any(dim=1)
    labels = torch.full_like(best_ious, matcher.labels[0], dtype=torch.int8)
    for threshold, label in zip(matcher.thresholds[1:-1], matcher.labels[1:], strict=True):
        labels.masked_fill_(best_ious >= threshold, label)
    labels.masked_fill_(is_best_candidate, POSITIVE)
    regions = samples.ignore_boxes[:, : max(samples.ignore_counts)]
    for start in range(0, regions.shape[1], step):
        covered = compute_intersections(regions[:, start : start + step], candidates).amax(dim=1)
        is_covered = covered > _IGNORE_OVERLAP * compute_areas(candidates)
        labels.masked_fill_(is_covered & (labels == BACKGROUND), IGNORED)
    return labels, best_boxes


def sample_matches(
    matches: Matches, seeds: Tensor, count: int, positive_fraction: float
) -> SampledMatches:
    """Draw up to `count` candidates for each image: the positives first, and then background.

    The draw is a hash of the image's seed and the candidate's index, so padding has no effect.
    """
    labels = matches.labels
    priorities = _hash(_hash(seeds)[:, None] + torch.arange(labels.shape[1], device=seeds.device))
    max_positives = min(int(count * positive_fraction), labels.shape[1])
    top = priorities.masked_fill(labels != POSITIVE, -1).topk(max_positives)
    ranks = priorities.masked_fill(labels != BACKGROUND, -1)
    boosted = torch.where(top.values >= 0, top.values + 2**31, ranks.gather(1, top.indices))
    ranks, indices = ranks.scatter(1, top.indices, boosted).topk(min(count, labels.shape[1]))
    sampled_labels = labels.gather(1, indices).masked_fill(ranks < 0, IGNORED)
    return SampledMatches(sampled_labels, matches.box_indices.gather(1, indices), indices)


def _hash(values: Tensor) -> Tensor:
    """A permutation of the integers below 2**31."""
    for multiplier in (0x45D9F3B, 0x2C1B3C6D, 0x297A2D39):
        values = (values & (2**31 - 1)) * multiplier & (2**31 - 1)
        values = values ^ (values >> 15)
    return values
