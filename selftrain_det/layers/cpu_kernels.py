"""Routes the convolutions of any network to kernels that are faster on a CPU than torch's own."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from selftrain_det.layers.int8_conv import Int8Convolution
from selftrain_det.layers.winograd import compute_weight_gradient, convolve_by_winograd

# Below these sizes, the transforms of Winograd's method cost more than it saves.
_MIN_TILES, _MIN_CHANNELS, _MIN_GRADIENT_CHANNELS = 48, 96, 48
# A tile costs as much as 4 pixels of a direct convolution, however few of its 16 are in the map.
_MIN_PIXELS_PER_TILE = 8
# Multiplications for each input value, from which int8 saves more than quantizing costs.
_MIN_INT8_WORK = {torch.float32: 128, torch.bfloat16: 1024}
# Narrower layers gain little, and their rounding cost a small detector 0.3 AP.
_MIN_INT8_CHANNELS = 96


class CpuKernels(TorchFunctionMode):
    """Within the context, ungrouped and undilated convolutions get the fastest kernel.

    With `use_int8`, weights must not change while this object lives.
    """

    def __init__(self, use_int8: bool = False) -> None:
        super().__init__()
        self._use_int8 = use_int8
        self._int8_layers: dict[Tensor, Int8Convolution] = {}

    def __torch_function__(
        self, function: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is F.conv2d and len(args) == 7 and _is_supported(*args):
            return self._convolve(*args[:5])
        return function(*args, **(kwargs or {}))

    def _convolve(
        self,
        features: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        stride: Sequence[int],
        padding: Sequence[int],
    ) -> Tensor:
        _, channels, height, width = weight.shape
        if self._use_int8 and _suits_int8(weight, stride):
            if weight not in self._int8_layers:
                self._int8_layers[weight] = Int8Convolution(weight, bias, stride, padding)
            return self._int8_layers[weight](features)
        is_float32 = weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if is_float32 and (height, width, *padding) == (3, 3, 1, 1) and channels >= 32:
            return _Convolution3x3.apply(features, weight, bias, tuple(stride))
        return F.conv2d(features, weight, bias, stride, padding)


def _is_supported(
    features: Tensor,
    _weight: Any,
    _bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
) -> bool:
    is_explicit = isinstance(stride, tuple) and isinstance(padding, tuple)
    is_plain = is_explicit and dilation == (1, 1) and groups == 1
    return is_plain and features.is_cpu and features.ndim == 4 and features.numel() > 0


def _suits_int8(weight: Tensor, stride: Sequence[int]) -> bool:
    out_channels, channels, height, width = weight.shape
    work = out_channels * height * width // (stride[0] * stride[1])
    is_large = channels >= _MIN_INT8_CHANNELS and work >= _MIN_INT8_WORK.get(
        weight.dtype, torch.inf
    )
    return is_large and isinstance(weight, nn.Parameter)


def _suits_winograd(features: Tensor, weight: Tensor, stride: Any, min_channels: int) -> bool:
    count, _, height, width = features.shape
    tiles_per_image = -(-height // 4) * -(-width // 4)
    return (
        stride == (1, 1)
        and count * tiles_per_image >= _MIN_TILES
        and height * width >= _MIN_PIXELS_PER_TILE * tiles_per_image
        and min(weight.shape[:2]) >= min_channels
    )


class _Convolution3x3(torch.autograd.Function):
    """With a padding of 1. oneDNN's weight gradient takes 2 to 5 times as long as its output."""

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, weight: Tensor, bias: Tensor | None, stride: tuple[int, int]
    ) -> Tensor:
        ctx.save_for_backward(features, weight)
        ctx.stride = stride
        if _suits_winograd(features, weight, stride, _MIN_CHANNELS):
            return convolve_by_winograd(features, weight, bias)
        return F.conv2d(features, weight, bias, stride, 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (features, weight), stride = ctx.saved_tensors, ctx.stride
        functions = _compute_input_gradient, _compute_weight_gradient, _compute_bias_gradient
        pairs = zip(functions, ctx.needs_input_grad, strict=False)
        return *(f(features, weight, gradient, stride) if x else None for f, x in pairs), None


def _compute_input_gradient(
    features: Tensor, weight: Tensor, gradient: Tensor, stride: tuple[int, int]
) -> Tensor:
    if _suits_winograd(features, weight, stride, _MIN_CHANNELS):
        return convolve_by_winograd(gradient, weight.flip(2, 3).transpose(0, 1), None)
    geometry = stride, (1, 1), (1, 1), False, (0, 0), 1
    mask = True, False, False
    return torch.ops.aten.convolution_backward(gradient, features, weight, None, *geometry, mask)[0]


def _compute_weight_gradient(
    features: Tensor, weight: Tensor, gradient: Tensor, stride: tuple[int, int]
) -> Tensor:
    if _suits_winograd(features, weight, stride, _MIN_GRADIENT_CHANNELS):
        return compute_weight_gradient(features, gradient)
    padded = F.pad(features.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1))
    patches = padded.unfold(1, 3, stride[0]).unfold(2, 3, stride[1]).permute(0, 1, 2, 4, 5, 3)
    rows = gradient.permute(0, 2, 3, 1).flatten(0, 2)
    return (rows.T @ patches.reshape(len(rows), -1)).view(len(weight), 3, 3, -1).permute(0, 3, 1, 2)


def _compute_bias_gradient(_features: Tensor, _weight: Tensor, gradient: Tensor, _: Any) -> Tensor:
    return gradient.sum(dim=(0, 2, 3))
