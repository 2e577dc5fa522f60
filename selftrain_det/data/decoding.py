"""Decodes image files without losing bit depth or bands."""

import importlib
import math
import struct
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, features
from PIL.PngImagePlugin import PngImageFile
from PIL.TiffImagePlugin import TiffImageFile

from selftrain_det.data.containers import open_image_source
from selftrain_det.utils.errors import UserError
from selftrain_det.utils.global_settings import MAX_PIXELS

_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "AVIF", "PPM", "JPEG2000")
type StoredPixels = tuple[Image.Image | np.ndarray, tuple[int, int], int]


class UnreadableImageError(UserError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"Cannot read the image {path}: {reason}. Replace or remove it.")
        self.path, self.reason = path, reason

    def __reduce__(self) -> tuple[type, tuple[Path, str]]:
        return type(self), (self.path, self.reason)


def decode_file(
    path: Path, long_side: float | None, pillow_only: bool = False, *, deep_only: bool = False
) -> StoredPixels:
    """The stored pixels, their full width and height, and the EXIF orientation.

    Pixels are an array if Pillow would lose depth or a band. `deep_only` skips decoding others.
    """
    try:
        if path.suffix.lower() == ".avif" and not features.check("avif"):
            importlib.import_module("pillow_avif")  # conda-forge builds Pillow without AVIF.
        if isinstance(source := open_image_source(path), Image.Image):
            return source, source.size, 1
        with source:
            return _decode_content(source, long_side, pillow_only, deep_only)
    except Image.DecompressionBombError as error:
        reason = f"it exceeds the limit of {MAX_PIXELS:,} pixels"
        raise UnreadableImageError(path, reason) from error
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, ImportError) as error:
        raise UnreadableImageError(path, getattr(error, "strerror", None) or str(error)) from error


def _decode_content(
    file: Any, long_side: float | None, pillow_only: bool, deep_only: bool
) -> StoredPixels:
    try:
        stored = Image.open(file, formats=_FORMATS)
    except Image.UnidentifiedImageError:
        return _decode_tiff(file)
    size = stored.size
    if not pillow_only and _has_bands_that_pillow_loses(stored):
        return _decode_tiff(file) if stored.format == "TIFF" else _decode_png(file, stored)
    if deep_only and stored.mode[0] not in "IF":
        return stored, size, 1
    if long_side is not None:
        width, height = (math.ceil(n * (long_side / max(size))) for n in size)
        stored.draft(None, (width, height))
    stored.load()
    orientation = stored.getexif().get(ExifTags.Base.Orientation, 1)
    return np.asarray(stored) if stored.mode[0] in "IF" else stored, size, orientation


def _has_bands_that_pillow_loses(image: Image.Image) -> bool:
    if isinstance(image, TiffImageFile):
        bits, band_count = np.max(image.tag_v2.get(258, 1)), image.tag_v2.get(277, 1)
        return image.mode != "CMYK" and band_count > 1 and (bits > 8 or band_count > 3)
    is_png = isinstance(image, PngImageFile)
    return is_png and image.mode[0] != "I" and ";16" in str(image.tile[0].args)  # type: ignore[attr-defined]


def _decode_png(file: Any, stored: Image.Image) -> StoredPixels:
    from imagecodecs import png_decode

    orientation = stored.getexif().get(ExifTags.Base.Orientation, 1)
    file.seek(0)
    return png_decode(file.read()), stored.size, orientation


def _decode_tiff(file: Any) -> StoredPixels:
    from tifffile import TiffFile, TiffFileError

    file.seek(0)
    try:
        with TiffFile(file) as tiff:
            page = tiff.pages.first
            if page.imagewidth * page.imagelength > MAX_PIXELS:
                raise Image.DecompressionBombError
            pixels = page.asarray()
            pixels = np.moveaxis(pixels, 0, -1) if page.axes == "SYX" else pixels
            return pixels, (page.imagewidth, page.imagelength), page.tags.valueof(274, 1)
    except (TiffFileError, IndexError, struct.error) as error:
        raise ValueError("it is empty, corrupt or in an unknown image format") from error
