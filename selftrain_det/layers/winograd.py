"""3x3 convolutions by Winograd's F(4x4, 3x3), which takes a quarter of the multiplications.

oneDNN has no such kernel for most CPUs. The relative error is about 1e-5 in float32.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

# The transforms of Lavin and Gray (2016) along one axis. A Kronecker square applies one to both.
_INPUT_TRANSFORM, _WEIGHT_TRANSFORM, _OUTPUT_TRANSFORM = (
    torch.kron(*[torch.tensor(rows, dtype=torch.float64)] * 2).float()
    for rows in (
        [
            [4, 0, -5, 0, 1, 0],
            [0, -4, -4, 1, 1, 0],
            [0, 4, -4, -1, 1, 0],
            [0, -2, -1, 2, 1, 0],
            [0, 2, -1, -2, 1, 0],
            [0, 4, 0, -5, 0, 1],
        ],
        [
            [1 / 4, 0, 0],
            [-1 / 6, -1 / 6, -1 / 6],
            [-1 / 6, 1 / 6, -1 / 6],
            [1 / 24, 1 / 12, 1 / 6],
            [1 / 24, -1 / 12, 1 / 6],
            [0, 0, 1],
        ],
        [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]],
    )
)
# In floats. Larger chunks are no faster, and would multiply the memory of the largest feature map.
_MAX_CHUNK_SIZE = 2**22


def convolve_by_winograd(features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.conv2d` with a stride and a padding of 1, into a channels-last tensor."""
    count, _, height, width = features.shape
    channels = len(weight)
    weights = (_WEIGHT_TRANSFORM @ weight.permute(2, 3, 0, 1).reshape(9, -1)).view(36, channels, -1)
    output = features.new_empty(count, -(-height // 4), 4, -(-width // 4), 4, channels)
    for chunk, tiles in _transform_input(features, channels):
        products = tiles @ weights.mT
        if bias is not None:
            products[7] += bias  # Point (1, 1) has a coefficient of 1 in all 16 outputs.
        target = output[chunk].permute(2, 4, 0, 1, 3, 5)
        target.copy_((_OUTPUT_TRANSFORM @ products.view(36, -1)).view_as(target))
    output = output.flatten(1, 2).flatten(2, 3)[:, :height, :width].permute(0, 3, 1, 2)
    # Detached, since autograd forbids in-place changes to a view that a custom function returns.
    return output.contiguous(memory_format=torch.channels_last).detach()


def compute_weight_gradient(features: Tensor, output_gradient: Tensor) -> Tensor:
    """The gradient of `convolve_by_winograd` with respect to its weight."""
    _, channels, height, width = output_gradient.shape
    padded = F.pad(output_gradient.permute(0, 2, 3, 1), (0, 0, 0, -width % 4, 0, -height % 4))
    blocks = padded.unfold(1, 4, 4).unfold(2, 4, 4)
    total = features.new_zeros(36, channels, features.shape[1])
    for chunk, tiles in _transform_input(features, channels):
        total.baddbmm_(_transform_tiles(_OUTPUT_TRANSFORM.T, blocks[chunk]).mT, tiles)
    gradient = _WEIGHT_TRANSFORM.T @ total.view(36, -1)
    return gradient.view(3, 3, channels, -1).permute(2, 3, 0, 1)


def _transform_input(features: Tensor, out_channels: int) -> Iterator[tuple[Any, Tensor]]:
    """Yield the index of some images or rows of tiles, and their 36 x tiles x C transform."""
    count, channels, height, width = features.shape
    padding = 0, 0, 1, 1 + -width % 4, 1, 1 + -height % 4
    tiles = F.pad(features.permute(0, 2, 3, 1), padding).unfold(1, 6, 4).unfold(2, 6, 4)
    row_count, row_size = tiles.shape[1], 36 * tiles.shape[2] * max(channels, out_channels)
    row_step = max(1, _MAX_CHUNK_SIZE // row_size)
    image_step = max(1, row_step // row_count)
    row_step = -(-row_count // -(-row_count // row_step))  # Equal chunks.
    for image in range(0, count, image_step):
        for row in range(0, row_count, row_step):
            chunk = slice(image, image + image_step), slice(row, row + row_step)
            yield chunk, _transform_tiles(_INPUT_TRANSFORM, tiles[chunk])


def _transform_tiles(transform: Tensor, tiles: Tensor) -> Tensor:
    points = tiles.permute(4, 5, 0, 1, 2, 3).reshape(transform.shape[1], -1)
    return (transform @ points).view(36, -1, tiles.shape[3])
