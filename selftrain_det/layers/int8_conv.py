"""Convolutions in 8-bit integers on oneDNN, with no calibration data."""

import math
import platform
from collections.abc import Sequence

import torch
from torch import Tensor

# A float32 sum with it holds the rounded addend in its low byte, faster than any conversion.
_ROUNDING_OFFSET = 1.5 * 2**23


def is_int8_supported() -> bool:
    return platform.machine() == "x86_64" and torch.cpu._is_avx2_supported()


class Int8Convolution:
    """Weights are scaled for each output channel, and inputs for each image when it is seen."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, stride: Sequence[int], padding: Sequence[int]
    ) -> None:
        # Without VNNI, sums of two products must fit 16 bits.
        limit = 127 if torch.cpu._is_vnni_supported() else 63
        weight = weight.float()
        scales = weight.abs().amax(dim=(1, 2, 3)).clamp(min=1e-20) / limit
        integers = (weight / scales[:, None, None, None]).round_().to(torch.int8)
        geometry = list(stride), list(padding), [1, 1], 1
        packed = torch.ops.onednn.qconv_prepack(integers, scales, 1.0, 0, *geometry, None)
        bias = None if bias is None else bias.float()
        self._arguments = packed, scales, torch.zeros_like(scales).long(), bias, *geometry

    def __call__(self, features: Tensor) -> Tensor:
        outputs = [self._convolve(image) for image in features.float().split(1)]
        return (outputs[0] if len(outputs) == 1 else torch.cat(outputs)).to(features.dtype)

    def _convolve(self, image: Tensor) -> Tensor:
        pixels = image.permute(0, 2, 3, 1).contiguous()
        low, high = (x.item() for x in pixels.aminmax())
        scale = max(max(high, 0) - min(low, 0), 1e-20) / 254
        zero_point = math.ceil(-low / scale) if low < 0 and math.isfinite(scale) else 0
        rounded = torch.add(torch.tensor(_ROUNDING_OFFSET + zero_point), pixels, alpha=1 / scale)
        integers = rounded.view(torch.int32).to(torch.uint8).permute(0, 3, 1, 2)
        return torch.ops.onednn.qconv2d_pointwise(
            integers, scale, zero_point, *self._arguments, 1.0, 0, torch.float32, "none", [], ""
        )
