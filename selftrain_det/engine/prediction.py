"""The detections in one image, as a notebook shows them."""

import io
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image

from selftrain_det.data.drawing import draw_detections
from selftrain_det.data.images import read_image
from selftrain_det.data.intensity import IntensityRange
from selftrain_det.structures.dataset import Detections
from selftrain_det.structures.masks import decode_mask
from selftrain_det.utils.errors import UserError

_MAX_DISPLAY_SIZE = 1280


@dataclass
class Prediction(Detections):
    classes: tuple[str, ...] = field(repr=False)
    threshold: float
    """The model's operating threshold."""
    source: Path | Image.Image = field(repr=False)
    intensity_range: IntensityRange = field(repr=False)

    @property
    def class_names(self) -> list[str]:
        """The class of each box."""
        return [self.classes[label] for label in self.labels]

    def decode_masks(self) -> np.ndarray:
        """K x H x W flags, for a model that predicts masks."""
        if self.masks is None:
            raise UserError("The model predicts no masks. Train one with MODEL.MASK_ON True.")
        masks = [decode_mask(rle) for rle in self.masks if rle]
        return np.array(masks, bool).reshape(-1, *self.size[::-1])

    def filter(self, threshold: float | None = None) -> Self:
        """The boxes from `threshold` up; by default, from the model's operating threshold."""
        threshold = self.threshold if threshold is None else threshold
        return replace(self.select(self.scores >= threshold), threshold=threshold)

    def draw(self, threshold: float | None = None) -> Image.Image:
        """A copy of the image with the boxes of `filter(threshold)`."""
        return self._draw(self.filter(threshold), max(self.size))

    def _draw(self, detections: Detections, max_size: int) -> Image.Image:
        if isinstance(self.source, Path):
            image = read_image(self.source, max_size, self.intensity_range).image
        else:
            image = self.source.copy()
        image.thumbnail((max_size, max_size))
        draw_detections(image, detections, self.classes)
        return image

    def _repr_png_(self) -> bytes:
        self._draw(self.filter(), _MAX_DISPLAY_SIZE).save(encoded := io.BytesIO(), "PNG")
        return encoded.getvalue()
