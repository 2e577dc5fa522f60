"""Splits a comparison of all boxes with all others into small, spatially local blocks."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

_BLOCK_SIZE = 128


def iterate_neighborhoods(
    boxes: Tensor, others: Tensor, max_count: int | None = None
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield indices into N x 4 `boxes` and M x 4 `others`, such that every overlapping pair is
    in one block. Each of `boxes` is in exactly one block.

    With `max_count`, an upper bound of N, the blocks are valid for every N when traced.
    """
    block_count = math.ceil((len(boxes) if max_count is None else max_count) / _BLOCK_SIZE)
    if block_count <= 1:
        yield _list_indices(boxes), _list_indices(others)
        return
    # Horizontal strips with equal numbers of boxes, each ordered from left to right.
    strip_size = _BLOCK_SIZE * math.ceil(math.sqrt(block_count))
    by_height = boxes[:, 1].argsort()
    for strip_start in range(0, block_count * _BLOCK_SIZE, strip_size):
        strip = by_height[strip_start : strip_start + strip_size]
        strip = strip[boxes[strip, 0].argsort()]
        nearby = _find_in_extent(boxes[strip], others)
        for start in range(0, strip_size, _BLOCK_SIZE):
            block = strip[start : start + _BLOCK_SIZE]
            yield block, nearby[_find_in_extent(boxes[block], others[nearby])]


def _list_indices(boxes: Tensor) -> Tensor:
    return torch.arange(boxes.shape[0], device=boxes.device)


def _find_in_extent(boxes: Tensor, others: Tensor) -> Tensor:
    """The indices of `others` that intersect the bounding box of `boxes`, which may be empty.

    Index 0 is always included, so that a reduction over the result is defined.
    """
    low = F.pad(boxes[:, :2], (0, 0, 0, 1), value=math.inf).amin(dim=0)
    high = F.pad(boxes[:, 2:], (0, 0, 0, 1), value=-math.inf).amax(dim=0)
    is_inside = (others[:, 2:] > low) & (others[:, :2] < high)
    return ((is_inside[:, 0] & is_inside[:, 1]) | (_list_indices(others) == 0)).nonzero()[:, 0]
