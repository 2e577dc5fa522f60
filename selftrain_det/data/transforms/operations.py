"""The named operations of detection AutoAugment and RandAugment."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from selftrain_det.data.transforms import color
from selftrain_det.data.transforms.affine import build_affine_matrix
from selftrain_det.data.transforms.annotated_image import GRAY, AnnotatedImage
from selftrain_det.data.transforms.mask_patches import shift_region


@dataclass(frozen=True)
class Magnitude:
    """The parameters of one application of an operation."""

    level: float
    """The magnitude divided by 10."""
    sign: int
    translation: float
    """The translation at level 1, in pixels of the file."""
    cutout: float
    """Half the size of the cutout square at level 1, in pixels of the file."""
    box_probability: float = 1.0

    @property
    def signed(self) -> float:
        return self.sign * self.level

    @property
    def factor(self) -> float:
        return 0.1 + 1.8 * self.level


Operation = Callable[[AnnotatedImage, Magnitude, np.random.Generator], AnnotatedImage]


def _wrap_color(adjust: Callable[[np.ndarray, Magnitude], np.ndarray]) -> Operation:
    return lambda annotated, magnitude, _: annotated.with_image(adjust(annotated.image, magnitude))


def _wrap_affine(build_matrix: Callable[[AnnotatedImage, Magnitude], np.ndarray]) -> Operation:
    return lambda annotated, magnitude, _: annotated.warp(build_matrix(annotated, magnitude))


def _compute_shift(annotated: AnnotatedImage, magnitude: Magnitude) -> float:
    return -magnitude.signed * magnitude.translation * annotated.scale


def _build_rotation_matrix(annotated: AnnotatedImage, magnitude: Magnitude) -> np.ndarray:
    angle = math.radians(30 * magnitude.signed)
    cos, sin = math.cos(angle), math.sin(angle)
    x, y = annotated.size[0] / 2, annotated.size[1] / 2
    return build_affine_matrix(cos, sin, x - cos * x - sin * y, -sin, cos, y + sin * x - cos * y)


def _apply_cutout(
    annotated: AnnotatedImage, magnitude: Magnitude, rng: np.random.Generator
) -> AnnotatedImage:
    half_size = round(int(magnitude.cutout * magnitude.level) * annotated.scale)
    center = rng.integers(annotated.size)
    return annotated.with_image(color.apply_cutout(annotated.image, center, half_size, GRAY[0]))


def _translate_box_contents(
    annotated: AnnotatedImage, magnitude: Magnitude, rng: np.random.Generator
) -> AnnotatedImage:
    shift = round(120 * magnitude.signed * annotated.scale)
    image, masks = annotated.image.copy(), annotated.masks
    for row in rng.permutation(np.flatnonzero(annotated.visibility)):
        if rng.random() < magnitude.box_probability:
            left, top, right, bottom = region = annotated.boxes[row].astype(int)
            patch = image[top:bottom, left:right]
            patch[:] = np.roll(patch, -shift, axis=0)
            patch[slice(-shift, None) if shift > 0 else slice(-shift)] = GRAY[0]
            masks = None if masks is None else shift_region(masks, annotated.boxes, region, shift)
    return replace(annotated, image=image, masks=masks)


BOX_ONLY = "BoxOnlyTranslateY"
OPERATIONS: dict[str, Operation] = {
    "Identity": lambda annotated, *_: annotated,
    "AutoContrast": _wrap_color(lambda image, _: color.stretch_contrast(image)),
    "Equalize": _wrap_color(lambda image, _: color.equalize(image)),
    "Invert": _wrap_color(lambda image, _: color.invert(image)),
    "Posterize": _wrap_color(lambda image, m: color.posterize(image, int(4 * m.level))),
    "Solarize": _wrap_color(lambda image, m: color.solarize(image, int(256 * m.level))),
    "SolarizeAdd": _wrap_color(lambda image, m: color.solarize_add(image, int(110 * m.level))),
    "Color": _wrap_color(lambda image, m: color.adjust_saturation(image, m.factor)),
    "Contrast": _wrap_color(lambda image, m: color.adjust_contrast(image, m.factor)),
    "Brightness": _wrap_color(lambda image, m: color.adjust_brightness(image, m.factor)),
    "Sharpness": _wrap_color(lambda image, m: color.adjust_sharpness(image, m.factor)),
    "Cutout": _apply_cutout,
    "Rotate": _wrap_affine(_build_rotation_matrix),
    "ShearX": _wrap_affine(lambda _, m: build_affine_matrix(xy=-0.3 * m.signed)),
    "ShearY": _wrap_affine(lambda _, m: build_affine_matrix(yx=-0.3 * m.signed)),
    "TranslateX": _wrap_affine(lambda image, m: build_affine_matrix(x0=_compute_shift(image, m))),
    "TranslateY": _wrap_affine(lambda image, m: build_affine_matrix(y0=_compute_shift(image, m))),
    BOX_ONLY: _translate_box_contents,
}
