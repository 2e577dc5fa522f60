"""The levels S1 to S4: a policy at the source resolution, then one warp to flip, scale and crop."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL.Image import Resampling

from selftrain_det.data.images import read_image
from selftrain_det.data.intensity import IntensityRange
from selftrain_det.data.transforms.affine import build_affine_matrix, transform_boxes
from selftrain_det.data.transforms.annotated_image import AnnotatedImage
from selftrain_det.data.transforms.policies import AutoAugment, Policy, RandAugment
from selftrain_det.structures.masks import Rle

if TYPE_CHECKING:
    from selftrain_det.config import Config

SCALE_RANGES = {"S1": (0.8, 1.2), "S2": (0.8, 1.2), "S3": (0.5, 2.0), "S4": (0.5, 2.0)}


@dataclass(frozen=True)
class DetectionAugmentation:
    crop_size: int
    """The maximum width and height of the result. The detector pads smaller images."""
    work_size: int
    """The long edge of the whole image at scale 1."""
    scale_range: tuple[float, float]
    policy: Policy | None = None
    flip: str = "horizontal"
    object_crop_probability: float = 0.0
    """The probability that a crop is positioned over a box."""
    antialias: bool = False
    """Whether to downscale with the same blur as inference."""
    intensity_range: IntensityRange = ()
    is_bgr: bool = False

    @classmethod
    def from_config(cls, cfg: "Config") -> "DetectionAugmentation":
        settings, randaugment = cfg.INPUT, cfg.INPUT.RANDAUGMENT
        policies: dict[str, Policy | None] = {
            "S1": None,
            "S2": AutoAugment(),
            "S3": AutoAugment(),
            "S4": RandAugment(randaugment.OPS, randaugment.COUNT, randaugment.MAGNITUDE),
        }
        return cls(
            crop_size=settings.SIZE,
            work_size=settings.WORK_SIZE or settings.SIZE,
            scale_range=settings.SCALE_RANGE or SCALE_RANGES[settings.AUGMENT],
            policy=policies[settings.AUGMENT],
            flip=settings.RANDOM_FLIP,
            object_crop_probability=settings.OBJECT_CROPS,
            intensity_range=settings.INTENSITY_RANGE,
            is_bgr=settings.FORMAT == "BGR",
        )

    def without_distortions(self) -> "DetectionAugmentation":
        """Return a copy that only flips and crops, and otherwise resizes as inference does.

        A model predicts slightly larger boxes on blurrier images than it was trained on. Training a
        student on sharper images than its teacher labeled would enlarge the boxes in every round.
        """
        return replace(self, scale_range=(1, 1), policy=None, antialias=True)

    def load(
        self,
        path: Path,
        boxes: np.ndarray,
        rng: np.random.Generator,
        masks: Sequence[Rle | None] | None = None,
    ) -> AnnotatedImage:
        """Decode an image at no more than the required resolution, and augment it."""
        long_edge = self.sample_long_edge(rng)
        return self.apply(self.read(path, boxes, long_edge).with_masks(masks), long_edge, rng)

    def order_channels(self, annotated: AnnotatedImage) -> AnnotatedImage:
        """For the model. This comes last, since all operations take RGB."""
        return annotated.with_image(annotated.image[..., ::-1].copy()) if self.is_bgr else annotated

    def sample_long_edge(self, rng: np.random.Generator) -> int:
        return round(rng.uniform(*self.scale_range) * self.work_size)

    def apply(
        self, annotated: AnnotatedImage, long_edge: int, rng: np.random.Generator
    ) -> AnnotatedImage:
        if self.policy is not None:
            annotated = self.policy(annotated, rng)
        width, height = (max(1, round(n * long_edge / max(annotated.size))) for n in annotated.size)
        matrix = build_affine_matrix(xx=width / annotated.size[0], yy=height / annotated.size[1])
        if self.flip in ("horizontal", "any") and rng.random() < 0.5:
            matrix = build_affine_matrix(xx=-1, x0=width) @ matrix
        if self.flip in ("vertical", "any") and rng.random() < 0.5:
            matrix = build_affine_matrix(yy=-1, y0=height) @ matrix
        if self.flip == "any" and rng.random() < 0.5:
            matrix, width, height = build_affine_matrix(0, 1, 0, 1, 0, 0) @ matrix, height, width
        max_offset = np.maximum((width - self.crop_size, height - self.crop_size), 0)
        offset = rng.random(2) * max_offset
        if rng.random() < self.object_crop_probability and annotated.visibility.any():
            row = rng.choice(np.flatnonzero(annotated.visibility))
            (box,) = transform_boxes(annotated.boxes[[row]], matrix)
            center = (box[:2] + box[2:]) / 2
            offset = (center - rng.uniform(0.1, 0.9, 2) * self.crop_size).clip(0, max_offset)
        left, top = np.floor(offset)
        size = min(width, self.crop_size), min(height, self.crop_size)
        return annotated.warp(build_affine_matrix(x0=-left, y0=-top) @ matrix, size, self.antialias)

    def read(self, path: Path, boxes: np.ndarray, long_edge: int) -> AnnotatedImage:
        """Decode an image, downscaled so that its long edge is under twice `long_edge`."""
        image, size, _ = read_image(path, long_edge, self.intensity_range)
        # The warp does not average pixels, so it must not downscale by more than 2.
        if (factor := max(image.size) // long_edge) > 1:
            reduced_size = max(1, image.width // factor), max(1, image.height // factor)
            image = image.resize(reduced_size, Resampling.BOX)
        return AnnotatedImage.from_array(np.asarray(image), boxes, size)
