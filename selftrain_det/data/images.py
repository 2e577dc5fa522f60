"""The single image reader: 8-bit RGB with the EXIF orientation applied."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from selftrain_det.data.decoding import UnreadableImageError as UnreadableImageError
from selftrain_det.data.decoding import decode_file
from selftrain_det.data.intensity import IntensityRange, scale_to_uint8

_ORIENTATION_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class DecodedImage(NamedTuple):
    image: Image.Image
    """Upright RGB, possibly decoded at a reduced size."""
    size: tuple[int, int]
    """Width and height of the upright image at full size: the coordinate system of all boxes."""
    orientation: int


def read_image(
    path: Path, long_side: float | None = None, intensity_range: IntensityRange = ()
) -> DecodedImage:
    """Decode a file. Given `long_side`, a JPEG may be downscaled to that size while decoding."""
    pixels, (width, height), orientation = decode_file(
        path, long_side, intensity_range == ("dtype",)
    )
    image = convert_to_rgb(pixels, intensity_range)
    if orientation not in _ORIENTATION_TRANSPOSES:
        return DecodedImage(image, (width, height), 1)
    size = (height, width) if orientation >= 5 else (width, height)
    return DecodedImage(image.transpose(_ORIENTATION_TRANSPOSES[orientation]), size, orientation)


def convert_to_rgb(
    pixels: Image.Image | np.ndarray, intensity_range: IntensityRange
) -> Image.Image:
    """Scale deep pixels to 8 bits, and draw transparent ones on white."""
    if isinstance(pixels, np.ndarray):
        pixels, opacity = split_bands(pixels)
        if pixels.dtype != np.uint8:
            pixels = scale_to_uint8(pixels, intensity_range)
        pixels = Image.fromarray(pixels)
        if opacity is not None:
            pixels.putalpha(Image.fromarray(opacity))
    if pixels.has_transparency_data:
        white = Image.new("RGBA", pixels.size, "white")
        pixels = Image.alpha_composite(white, pixels.convert("RGBA"))
    return pixels if pixels.mode == "RGB" else pixels.convert("RGB")


def split_bands(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """The first band or the first three, and an 8-bit alpha channel if the last band is one.

    Writers tag a fourth band, such as near infrared, as alpha. Only a mask is taken for one.
    """
    if pixels.ndim == 2:
        return pixels, None
    band_count, last_band = pixels.shape[2], pixels[..., -1]
    color = pixels[..., :3] if band_count >= 3 else pixels[..., 0]
    opaque = np.iinfo(pixels.dtype).max if pixels.dtype.kind == "u" else 1
    if band_count in (2, 4) and ((last_band == 0) | (last_band == opaque)).mean() > 0.9:
        return color, (last_band * (255 / opaque)).clip(0, 255).round().astype(np.uint8)
    return color, None


def read_deep_pixels(path: Path) -> np.ndarray | None:
    """The color bands of a deep image. An 8-bit or unreadable image gives None."""
    with suppress(UnreadableImageError):
        if isinstance(pixels := decode_file(path, None, deep_only=True)[0], np.ndarray):
            return split_bands(pixels)[0] if pixels.dtype != np.uint8 else None
    return None


def apply_orientation_to_boxes(
    boxes: np.ndarray, stored_size: tuple[int, int], orientation: int
) -> np.ndarray:
    """Transform (N, 4) `boxes` from stored pixel coordinates to upright coordinates."""
    xs, ys = boxes[:, 0::2], boxes[:, 1::2]
    if orientation in (2, 3, 7, 8):
        xs = stored_size[0] - xs[:, ::-1]
    if orientation in (3, 4, 6, 7):
        ys = stored_size[1] - ys[:, ::-1]
    if orientation >= 5:
        xs, ys = ys, xs
    return np.stack([xs, ys], axis=2).reshape(-1, 4)
