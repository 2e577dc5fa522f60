"""Antialiased resizing in operators that every ONNX runtime has."""

import torch
from torch import Tensor


def resize_axis(images: Tensor, axis: int, new_length: Tensor, is_cubic: bool = False) -> Tensor:
    """Pillow's bilinear or bicubic filter along one axis of N x C x H x W `images`."""
    length = torch._shape_as_tensor(images)[axis].float()
    scale = length / new_length.float()
    width = scale.clamp(min=1)
    radius = width * (2 if is_cubic else 1)
    centers = (torch.arange(new_length.long())[:, None] + 0.5) * scale  # type: ignore[call-overload]
    taps = (centers - radius + 0.5).floor() + torch.arange((2 * radius).ceil().long())  # type: ignore[call-overload]
    x = ((taps + 0.5 - centers) / width).abs()
    weights = (1 - x).clamp(min=0)
    if is_cubic:
        outer = (((x - 5) * x + 8) * x - 4) * -0.5 * (x < 2).float()
        weights = torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, outer)
    weights = weights * ((taps >= 0) & (taps < length)).float()
    weights = weights / weights.sum(dim=1, keepdim=True)
    rows = images.transpose(0, axis)[taps.clamp(min=0).minimum(length - 1).long()]
    return (rows * weights[:, :, None, None, None]).sum(dim=1).transpose(0, axis)
