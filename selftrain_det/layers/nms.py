"""Top-k selection and non-maximum suppression (NMS) for a whole batch."""

import math
from dataclasses import replace

import torch
from detectron2.layers import batched_nms
from torch import Tensor

from selftrain_det.layers.box_overlap import MAX_PAIRS_PER_CHUNK, compute_pairwise_iou
from selftrain_det.structures.batches import stack_padded
from selftrain_det.structures.padded_detections import PaddedDetections, gather_rows, select_largest

# Each test for convergence makes the host wait.
_ITERATIONS_PER_TEST = 4


def select_top_logits(logits: Tensor, max_count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The N x K rows, classes and float32 values of the largest of N x P x C `logits`."""
    # The k largest values lie in the k rows with the largest maxima.
    class_count, (_, rows) = logits.shape[2], select_largest(logits.amax(dim=2).float(), max_count)
    best_rows = gather_rows(logits, rows)
    values, indices = select_largest(best_rows.flatten(1).float(), max_count)
    rows = rows.gather(1, indices.div(class_count, rounding_mode="trunc"))
    return rows, indices % class_count, values


def select_candidates(
    boxes: Tensor, scores: Tensor, min_score: float, max_count: int
) -> PaddedDetections:
    """The best pairs of a box and a class, from N x P x 4 `boxes` and N x P x C `scores`."""
    rows, classes, scores = select_top_logits(scores, max_count)
    return PaddedDetections(gather_rows(boxes, rows), scores, classes).select(scores > min_score)


def compute_same_class_iou(first: PaddedDetections, second: PaddedDetections) -> Tensor:
    """N x M x K IoUs, which are 0 between classes and for padding."""
    first_classes = first.classes.masked_fill(~first.is_valid, -1)[:, :, None]
    second_classes = second.classes.masked_fill(~second.is_valid, -2)[:, None]
    ious = compute_pairwise_iou(first.boxes, second.boxes)
    return ious.masked_fill(first_classes != second_classes, 0)


def apply_nms(
    candidates: PaddedDetections, max_iou: float, max_count: int = 2**30
) -> PaddedDetections:
    """Greedy NMS within each image and class. The result is sorted by score."""
    if torch.jit.is_tracing():  # One image, whose tensors keep their shapes.
        scores = _suppress_sequentially(max_iou, *(x[0] for x in vars(candidates).values()))
        return replace(candidates, scores=scores[None]).keep_top(max_count)
    candidates = candidates.keep_top()
    if not candidates.boxes.is_cpu:
        return apply_tiled_nms(candidates, max_iou, max_count)
    # On a CPU, one sequential kernel for each image is faster than any matrix of IoUs.
    rows = [
        _suppress_sequentially(max_iou, *(x[index, :count] for x in vars(candidates).values()))
        for index, count in enumerate(candidates.is_valid.sum(dim=1).tolist())
    ]
    return replace(candidates, scores=stack_padded(rows, -math.inf)).keep_top(max_count)


def _suppress_sequentially(
    max_iou: float, boxes: Tensor, scores: Tensor, classes: Tensor
) -> Tensor:
    """The scores, with -inf for the suppressed boxes."""
    kept = batched_nms(boxes, scores, classes, max_iou)
    return torch.full_like(scores, -math.inf).scatter(0, kept, scores[kept])


def apply_tiled_nms(
    candidates: PaddedDetections, max_iou: float, max_count: int, tile_size: int = 0
) -> PaddedDetections:
    """`apply_nms` for sorted `candidates`, on a tile of all images' next candidates at a time."""
    image_count, count = candidates.scores.shape
    tile_size = tile_size or math.isqrt(MAX_PAIRS_PER_CHUNK["cuda"] // image_count)
    kept = candidates.map_tensors(lambda x: x[:, :0])
    for start in range(0, count, tile_size):
        tile = candidates.map_tensors(lambda x: x.split(tile_size, dim=1)[start // tile_size])  # noqa: B023
        is_free = tile.is_valid & ~(compute_same_class_iou(kept, tile) > max_iou).any(dim=1)
        suppresses = (compute_same_class_iou(tile, tile) > max_iou).triu(1)
        # The only fixed point is the greedy result, since a box depends on earlier ones alone.
        previous, is_kept = None, is_free
        while previous is None or not torch.equal(previous, is_kept):
            for _ in range(_ITERATIONS_PER_TEST):
                previous, is_kept = is_kept, is_free & ~(suppresses & is_kept[..., None]).any(dim=1)
        kept = PaddedDetections.concatenate([kept, tile.select(is_kept)]).keep_top(max_count)
        if ((kept.is_valid.sum(dim=1) == max_count) | ~tile.is_valid[:, -1]).all():
            break
    return kept
