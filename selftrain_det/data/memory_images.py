"""Images as a notebook has them: paths, PIL images, arrays and tensors."""

import os
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor

from selftrain_det.data.images import DecodedImage, convert_to_rgb
from selftrain_det.data.intensity import IntensityRange
from selftrain_det.utils.errors import UserError

type ImageInput = str | os.PathLike[str] | Image.Image | np.ndarray | Tensor
# Resampling can push the values of an image slightly outside its range.
_RANGE_TOLERANCE = 0.1


def convert_input(image: ImageInput, intensity_range: IntensityRange) -> Path | DecodedImage:
    if isinstance(image, str | os.PathLike):
        return Path(image).expanduser()
    if isinstance(image, Image.Image):
        upright = ImageOps.exif_transpose(image)
        pixels = np.asarray(upright) if upright.mode[0] in "IF" else upright
    elif isinstance(image, np.ndarray | Tensor):
        pixels = _convert_array(image, intensity_range)
    else:
        raise UserError(
            f"Cannot detect in a {type(image).__name__}. Give a path, a PIL image, an array, a "
            "tensor, or a list of them."
        )
    rgb = convert_to_rgb(pixels, intensity_range)
    return DecodedImage(rgb, rgb.size, 1)


def _convert_array(image: np.ndarray | Tensor, intensity_range: IntensityRange) -> np.ndarray:
    """H x W or H x W x C values: 8-bit ones, or those of a deep image."""
    is_tensor, shape = isinstance(image, Tensor), tuple(image.shape)
    if isinstance(image, Tensor):
        image = (image.float() if image.is_floating_point() else image).numpy(force=True)
    if image.ndim == 3:
        is_first, is_last = shape[0] <= 4, shape[2] <= 4
        image = np.moveaxis(image, 0, 2) if is_first and (is_tensor or not is_last) else image
    if not image.size or image.ndim not in (2, 3) or image.shape[2:] > (16,):
        raise UserError(
            f"An image must be H x W, H x W x 3 or 3 x H x W, but its shape is {shape}."
        )
    pixels = image[..., :3] if image.ndim == 3 else image  # A fourth channel is never alpha.
    if len(intensity_range) == 2 or pixels.dtype in (np.uint8, np.uint16):
        return pixels
    low, high = float(np.nanmin(pixels)), float(np.nanmax(pixels))
    is_fraction = pixels.dtype.kind in "fb" and high <= 1 + _RANGE_TOLERANCE
    limit = 1 if is_fraction else 255
    if (
        low >= -_RANGE_TOLERANCE * limit
        and high <= (1 + _RANGE_TOLERANCE) * limit
        and not (
            low < -_RANGE_TOLERANCE and high < 10  # The mark of ImageNet's normalization.
        )
    ):
        return (np.nan_to_num(pixels * (255 / limit))).round().clip(0, 255).astype(np.uint8)
    if low < 0 and high < 10:
        raise UserError(
            f"The image's values range from {low:.2f} to {high:.2f}, as if it were normalized. "
            "Give values from 0 to 1 or from 0 to 255: the model normalizes them itself."
        )
    return pixels
