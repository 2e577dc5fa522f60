"""Training crops of images that are too large to be resized or augmented as a whole."""

import threading
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from selftrain_det.data.image_files import stat_or_mark_missing
from selftrain_det.data.images import DecodedImage, read_image
from selftrain_det.data.intensity import IntensityRange
from selftrain_det.data.tiles import render_region
from selftrain_det.data.transforms.affine import clip_boxes
from selftrain_det.data.transforms.annotated_image import AnnotatedImage
from selftrain_det.data.transforms.detection import DetectionAugmentation

CROPS_PER_DECODE = 48
"""The consecutive draws that share an image."""
# These crops come from the whole image at the tile size, as in the pass for large objects.
_WHOLE_IMAGE_FRACTION = 0.1
# In pixels of that view. A smaller object is left to the tiles.
_MIN_VISIBLE_SIZE = 6
_decode_lock = threading.Lock()


@lru_cache(maxsize=4)
def _read_cached(
    path: Path, _status: object, long_side: float, intensity_range: IntensityRange
) -> DecodedImage:
    return read_image(path, long_side, intensity_range)


@dataclass(frozen=True)
class TileSampler:
    augmentation: DetectionAugmentation
    scale: float

    def load(
        self, path: Path, size: np.ndarray, boxes: np.ndarray, rng: np.random.Generator
    ) -> AnnotatedImage:
        """An augmented crop of the image at `path`, whose (width, height) is `size`."""
        settings = self.augmentation
        long_side = settings.scale_range[1] * max(self.scale * size.max(), settings.work_size)
        status = stat_or_mark_missing(str(path))
        with _decode_lock:
            decoded = _read_cached(path, status, long_side, settings.intensity_range)
        scale, is_visible = self.scale, np.ones(len(boxes), bool)
        if rng.random() < _WHOLE_IMAGE_FRACTION and scale * size.max() > settings.work_size:
            scale = settings.work_size / size.max()
            is_visible = scale * (boxes[:, 2:] - boxes[:, :2]).max(axis=1) >= _MIN_VISIBLE_SIZE
        scale *= rng.uniform(*settings.scale_range)
        extent = np.minimum(settings.crop_size / scale, size)
        corner = rng.random(2) * (size - extent)
        if rng.random() < settings.object_crop_probability and is_visible.any():
            center = boxes[rng.choice(np.flatnonzero(is_visible))].reshape(2, 2).mean(axis=0)
            corner = (center - rng.uniform(0.1, 0.9, 2) * extent).clip(0, size - extent)
        pixels = render_region(decoded, np.concatenate([corner, corner + extent]), scale)
        scales = np.tile(pixels.shape[1::-1] / extent, 2)
        shifted = (boxes - np.tile(corner, 2)) * scales
        clipped, visibility = clip_boxes(shifted, (pixels.shape[1], pixels.shape[0]))
        crop = AnnotatedImage(pixels, clipped, visibility * is_visible, scale)
        return replace(settings, object_crop_probability=0).apply(crop, max(crop.size), rng)
