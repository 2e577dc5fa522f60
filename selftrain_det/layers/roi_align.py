"""RoIAlign as a weighted lookup in a channels-last feature table.

torchvision's CPU kernel is single-threaded and channels-first, and dominates the step time.
"""

from collections.abc import Sequence
from typing import Any

import torch
from detectron2.modeling.poolers import ROIPooler, assign_boxes_to_levels
from detectron2.structures import Boxes
from torch import Tensor
from torch.nn import functional as F

from selftrain_det.layers.sparse_conv import flatten_feature_maps


def apply_roi_pooler(pooler: ROIPooler, features: Sequence[Tensor], regions: list[Boxes]) -> Tensor:
    """Compute `pooler(features, regions)`, (R, C, bins, bins), with float32 box coordinates."""
    if not features[0].is_cpu or torch.jit.is_tracing():
        return pooler([level.float() for level in features], regions)
    canonical = pooler.canonical_box_size, pooler.canonical_level
    levels = assign_boxes_to_levels(regions, pooler.min_level, pooler.max_level, *canonical)
    shapes = torch.tensor([level.shape[2:] for level in features])
    cell_counts = shapes.prod(dim=1)
    image_indices = torch.repeat_interleave(torch.tensor([len(boxes) for boxes in regions]))
    row_offsets = image_indices * cell_counts.sum() + (cell_counts.cumsum(0) - cell_counts)[levels]
    boxes = Boxes.cat(regions).tensor / 2.0 ** (levels + pooler.min_level)[:, None] - 0.5
    bin_count, ratio = pooler.output_size[0], pooler.level_poolers[0].sampling_ratio
    heights, widths = shapes[levels].T
    with torch.autocast("cpu", enabled=False):
        ys, y_weights = _compute_axis_taps(boxes[:, 1], boxes[:, 3], heights, bin_count, ratio)
        xs, x_weights = _compute_axis_taps(boxes[:, 0], boxes[:, 2], widths, bin_count, ratio)
        # Region, bin row, bin column, tap row, tap column.
        nonzero_taps = (y_weights > 0)[:, :, None, :, None] & (x_weights > 0)[:, None, :, None, :]
        region, row, column, tap_row, tap_column = nonzero_taps.nonzero(as_tuple=True)
        sources = (row_offsets[:, None, None] + ys * widths[:, None, None])[region, row, tap_row]
        sources += xs[region, column, tap_column]
        weights = y_weights[region, row, tap_row] * x_weights[region, column, tap_column]
        targets = (region * bin_count + row) * bin_count + column
        table = flatten_feature_maps(features)
        pooled = _SparseProduct.apply(table, sources, targets, weights, len(boxes) * bin_count**2)
    return pooled.view(len(boxes), bin_count, bin_count, features[0].shape[1]).permute(0, 3, 1, 2)


def _compute_axis_taps(
    low: Tensor, high: Tensor, size: Tensor, bin_count: int, ratio: int
) -> tuple[Tensor, Tensor]:
    """Return the cell indices and mean bilinear weights along one axis, (R, bins, taps) each."""
    bin_size = ((high - low) / bin_count)[:, None, None]
    sample_counts = bin_size.ceil().clamp(min=1) if ratio <= 0 else torch.full_like(bin_size, ratio)
    index = torch.arange(int(sample_counts.max()) if len(sample_counts) else 1)
    offsets = torch.arange(bin_count)[:, None] + (index + 0.5) / sample_counts
    positions, size = low[:, None, None] + bin_size * offsets, size[:, None, None]
    is_valid = (index < sample_counts) & (positions >= -1) & (positions <= size)
    positions = positions.clamp(min=0).minimum(size - 1)
    tap_count = int(bin_size.max()) + 3 if len(bin_size) else 1
    cells = positions[:, :, :1].floor() + torch.arange(tap_count)
    weights = (1 - (positions[:, :, None, :] - cells[..., None]).abs()).clamp(min=0)
    weights = weights * (is_valid / sample_counts)[:, :, None, :]
    return cells.long(), weights.sum(dim=3)


class _SparseProduct(torch.autograd.Function):
    """out[target] += weight * table[source], for entries sorted by target."""

    @staticmethod
    def forward(
        ctx: Any, table: Tensor, sources: Tensor, targets: Tensor, weights: Tensor, row_count: int
    ) -> Tensor:
        ctx.save_for_backward(sources, targets, weights)
        ctx.row_count = len(table)
        counts = torch.bincount(targets, minlength=row_count)
        offsets = F.pad(counts.cumsum(0), (1, 0))
        return F.embedding_bag(
            sources,
            table.detach(),
            offsets,
            mode="sum",
            per_sample_weights=weights.to(table.dtype),
            include_last_offset=True,
        )

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        sources, targets, weights = ctx.saved_tensors
        sources, order = sources.sort(stable=True)
        transposed = targets[order], sources, weights[order], ctx.row_count
        return _SparseProduct.apply(grad_output.contiguous(), *transposed), None, None, None, None
