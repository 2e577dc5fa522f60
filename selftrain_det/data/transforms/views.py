"""The augmented views of classification and pre-training."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np
from PIL import Image

from selftrain_det.data.transforms import color
from selftrain_det.data.transforms.annotated_image import GRAY, AnnotatedImage
from selftrain_det.data.transforms.policies import RANDAUGMENT_OPERATIONS, RandAugment

ImageTransform = Callable[[np.ndarray, np.random.Generator], np.ndarray]


@dataclass(frozen=True)
class ViewAugmentation:
    """Maps an image to a (size, size, 3) view. perspective, blur and solarize are probabilities."""

    min_area: float = 0.0
    """The minimum area fraction of a random resized crop; 0 selects pad-and-crop instead."""
    fill: int | None = None
    """The padding intensity; None selects reflection padding."""
    bicubic: bool = False
    perspective: float = 0.0
    policy: ImageTransform | None = None
    jitter: tuple[float, float, float, float] | None = None
    """Brightness, contrast, saturation and hue, at p = 0.8; then grayscale at p = 0.2."""
    blur: float = 0.0
    solarize: float = 0.0
    cutout: int | None = None
    """The fill intensity of a cutout square of half the image size."""

    def __call__(self, image: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
        if self.min_area:
            region = _crop_random_region(image, self.min_area, rng)
            image = resize(region, size, size, bicubic=self.bicubic)
        else:
            image = _pad_and_crop(resize(image, size, size), self.fill, rng)
        flip, perspective, jitter, grayscale, blur, solarize = rng.random(6)
        if flip < 0.5:
            image = cv2.flip(image, 1)
        if perspective < self.perspective:
            image = _warp_perspective(image, rng)
        if self.policy:
            image = self.policy(image, rng)
        if self.jitter and jitter < 0.8:
            image = jitter_colors(image, self.jitter, rng)
        if self.jitter and grayscale < 0.2:
            image = color.convert_to_grayscale(image)
        if blur < self.blur:
            image = cv2.GaussianBlur(image, (size // 10 | 1,) * 2, rng.uniform(0.1, 2))
        if solarize < self.solarize:
            image = color.solarize(image, 128)
        if self.cutout is not None:
            image = color.apply_cutout(image, rng.integers(size, size=2), size // 4, self.cutout)
        return image


def resize(image: np.ndarray, width: int, height: int, *, bicubic: bool = False) -> np.ndarray:
    # Halving by area averaging is fast, and limits aliasing in the final interpolation.
    while image.shape[0] >= 2 * height and image.shape[1] >= 2 * width:
        image = cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    interpolation = cv2.INTER_CUBIC if bicubic else cv2.INTER_LINEAR
    return cv2.resize(image, (width, height), interpolation=interpolation)


def crop_center(image: np.ndarray, size: int) -> np.ndarray:
    """Return the evaluation view: the central 224/256 of a large image, or all of a small one."""
    if max(image.shape[:2]) > max(size, 64):
        crop_size = max(1, round(min(image.shape[:2]) * 224 / 256))
        top, left = ((length - crop_size) // 2 for length in image.shape[:2])
        image = image[top : top + crop_size, left : left + crop_size]
    return resize(image, size, size)


def _crop_random_region(image: np.ndarray, min_area: float, rng: np.random.Generator) -> np.ndarray:
    height, width = image.shape[:2]
    for _ in range(10):
        area_draw, aspect_draw, x_draw, y_draw = rng.random(4).tolist()
        area = (min_area + area_draw * (1 - min_area)) * width * height
        aspect = (4 / 3) ** (2 * aspect_draw - 1)
        crop_width, crop_height = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < crop_width <= width and 0 < crop_height <= height:
            left = int(x_draw * (width - crop_width + 1))
            top = int(y_draw * (height - crop_height + 1))
            return image[top : top + crop_height, left : left + crop_width]
    return image


def _pad_and_crop(image: np.ndarray, fill: int | None, rng: np.random.Generator) -> np.ndarray:
    size = len(image)
    pad = size // 8
    border = cv2.BORDER_REFLECT_101 if fill is None else cv2.BORDER_CONSTANT
    padded = cv2.copyMakeBorder(image, pad, pad, pad, pad, border, value=(fill or 0,) * 3)
    left, top = rng.integers(2 * pad + 1, size=2)
    return padded[top : top + size, left : left + size]


def _warp_perspective(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Move each corner inward by up to a quarter of the image size."""
    corners = np.array([[0, 0], [1, 0], [1, 1], [0, 1]], np.float32)
    target_corners = np.abs(corners - rng.uniform(0, 0.25, (4, 2))).astype(np.float32)
    matrix = cv2.getPerspectiveTransform(corners * len(image), target_corners * len(image))
    return cv2.warpPerspective(image, matrix, image.shape[:2])


def jitter_colors(
    image: np.ndarray, ranges: Sequence[float], rng: np.random.Generator
) -> np.ndarray:
    adjustments = (
        color.adjust_brightness,
        color.adjust_contrast,
        color.adjust_saturation,
        color.adjust_hue,
    )
    amounts = rng.uniform(-1, 1, 4) * ranges + (1, 1, 1, 0)
    for index in rng.permutation(4):
        image = adjustments[index](image, amounts[index])
    return image


_NOT_IN_FIXMATCH = ("Invert", "SolarizeAdd", "Cutout")
_FIXMATCH_POLICY = RandAugment(
    [name for name in RANDAUGMENT_OPERATIONS if name not in _NOT_IN_FIXMATCH],
    translation=10,
    probability=0.5,
)


def _apply_randaugment(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return _FIXMATCH_POLICY(AnnotatedImage.from_array(image, np.zeros((0, 4))), rng).image


def _apply_cifar_autoaugment(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Apply torchvision's CIFAR-10 policy, with random numbers from `rng`."""
    from torchvision.transforms import autoaugment

    policy = autoaugment.AutoAugment(autoaugment.AutoAugmentPolicy.CIFAR10)
    magnitudes = policy._augmentation_space(10, image.shape[:2])
    pil_image = Image.fromarray(image)
    for name, probability, level in policy.policies[rng.integers(len(policy.policies))]:
        if rng.random() < probability:
            levels, signed = magnitudes[name]
            sign = rng.choice((-1, 1)) if level is not None and signed else 1
            amount = 0.0 if level is None else float(levels[level]) * sign
            pil_image = autoaugment._apply_op(pil_image, name, amount, policy.interpolation, None)
    return np.asarray(pil_image)


MILD_JITTER = (0.4, 0.4, 0.4, 0.1)
_BYOL = ViewAugmentation(0.08, bicubic=True, jitter=(0.4, 0.4, 0.2, 0.1))
VIEWS = {
    "crop": ViewAugmentation(0.08),
    "weak": ViewAugmentation(0.2),
    "colour": ViewAugmentation(0.2, jitter=MILD_JITTER),
    "moco": ViewAugmentation(0.2, jitter=MILD_JITTER, blur=0.5),
    "simclr": ViewAugmentation(0.08, jitter=(0.8, 0.8, 0.8, 0.2), blur=0.5),
    "simclr_cifar": ViewAugmentation(0.08, jitter=MILD_JITTER),
    "byol_1": replace(_BYOL, blur=1.0),
    "byol_2": replace(_BYOL, blur=0.1, solarize=0.2),
    "shift": ViewAugmentation(),
    "shift_cutout": ViewAugmentation(fill=GRAY[0], cutout=0),
    "shift_colour": ViewAugmentation(fill=0, jitter=MILD_JITTER),
    "randaugment": ViewAugmentation(policy=_apply_randaugment, cutout=GRAY[0]),
    "autoaugment": ViewAugmentation(0.2, policy=_apply_cifar_autoaugment),
    "perspective": ViewAugmentation(0.2, perspective=0.5),
    "perspective_moco": ViewAugmentation(0.2, perspective=0.5, jitter=MILD_JITTER, blur=0.5),
}
