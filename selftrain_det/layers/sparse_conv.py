"""Sparse evaluation of a convolution stack at selected locations, equal to the dense result."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from detectron2.layers import Conv2d
from torch import Tensor, nn
from torch.nn import functional as F

# Gathering costs more per location than a dense convolution does.
_MAX_COVERAGE = 0.4
# Few distinct matrix shapes keep the kernel caches warm.
_ROW_MULTIPLE = 64


def flatten_feature_maps(feature_maps: Sequence[Tensor]) -> Tensor:
    """Flatten (N, C, H, W) levels into one (rows, C) table, ordered by image, level, y and x."""
    tables = [level.permute(0, 2, 3, 1).flatten(1, 2) for level in feature_maps]
    return torch.cat(tables, 1).flatten(0, 1)


def compute_dense_outputs(layers: Sequence[nn.Module], features: Sequence[Tensor]) -> Tensor:
    """Return all rows of the flattened outputs of `layers`."""
    outputs = []
    for level in features:
        for layer in layers:
            level = layer(level)
        outputs.append(level)
    return flatten_feature_maps(outputs)


def compute_sparse_outputs(
    layers: Sequence[nn.Module], features: Sequence[Tensor], rows: Tensor
) -> Tensor:
    """Return `rows` of the flattened outputs of `layers`, (len(rows), C). May run densely."""
    plan = _plan_gathers(layers, features, rows) if all(map(_supports_sparse, layers)) else None
    if plan is None:
        return compute_dense_outputs(layers, features).index_select(0, rows)
    table = flatten_feature_maps(features)
    for layer in layers:
        if isinstance(layer, nn.Conv2d):
            if layer.kernel_size == (3, 3):
                taps = plan.pop()
                table = F.pad(table, (0, 0, 0, 1)).index_select(0, taps.flatten())
                table = table.view(len(taps), 9 * layer.in_channels)
            table = F.linear(table, layer.weight.permute(0, 2, 3, 1).flatten(1), layer.bias)
            layer = getattr(layer, "activation", None) or nn.Identity()
        table = layer(table)
    return table[: len(rows)]


def _supports_sparse(layer: nn.Module) -> bool:
    """Accept ReLUs and plain 1x1 or 3x3 convolutions; a norm depends on every location."""
    if type(layer) not in (nn.Conv2d, Conv2d):
        return isinstance(layer, nn.ReLU)
    geometry = layer.kernel_size, layer.padding, layer.stride, layer.dilation, layer.groups
    supported = [((size, size), (size // 2,) * 2, (1, 1), (1, 1), 1) for size in (1, 3)]
    return geometry in supported and getattr(layer, "norm", None) is None


def _plan_gathers(
    layers: Sequence[nn.Module], features: Sequence[Tensor], rows: Tensor
) -> list[Tensor] | None:
    """Return the (rows, 9) input indices of each 3x3 layer, last first; None if dense is faster."""
    shapes = tuple((level.shape[2], level.shape[3]) for level in features)
    neighbors = _build_neighbor_table(shapes, rows.device)
    rows_per_image, total_rows = len(neighbors), len(neighbors) * len(features[0])
    depth = sum(getattr(layer, "kernel_size", None) == (3, 3) for layer in layers)
    plan, computed_rows = [], 0
    for remaining in reversed(range(depth)):
        computed_rows += len(rows)
        if computed_rows + remaining * len(rows) > _MAX_COVERAGE * depth * total_rows:
            return None
        local_rows = rows % rows_per_image
        taps = neighbors[local_rows]
        taps = torch.where(taps < 0, total_rows, taps + (rows - local_rows)[:, None])
        zero_row = total_rows
        if remaining:
            inside = taps < total_rows
            rows, positions = taps[inside].unique(return_inverse=True)
            zero_row = _round_up_rows(len(rows))
            taps = torch.full_like(taps, zero_row).masked_scatter(inside, positions)
        plan.append(F.pad(taps, (0, 0, 0, _round_up_rows(len(taps)) - len(taps)), value=zero_row))
    return plan or None


def _round_up_rows(count: int) -> int:
    return max(1, -(-count // _ROW_MULTIPLE)) * _ROW_MULTIPLE


@lru_cache(maxsize=32)
def _build_neighbor_table(shapes: tuple[tuple[int, int], ...], device: torch.device) -> Tensor:
    """Return the (rows, 9) indices of each location's 3x3 neighborhood; -1 marks padding."""
    tables, start = [], 0
    for height, width in shapes:
        grid = torch.arange(start, start + height * width, device=device).view(height, width)
        windows = F.pad(grid, (1, 1, 1, 1), value=-1).unfold(0, 3, 1).unfold(1, 3, 1)
        tables.append(windows.reshape(-1, 9))
        start += height * width
    return torch.cat(tables)
