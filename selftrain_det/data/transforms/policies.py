"""Policies that sample and apply operations to one image."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from selftrain_det.data.transforms.annotated_image import AnnotatedImage
from selftrain_det.data.transforms.operations import BOX_ONLY, OPERATIONS, Magnitude

Policy = Callable[[AnnotatedImage, np.random.Generator], AnnotatedImage]

# Detection policy v0: sub-policies of (operation, probability, magnitude).
AUTOAUGMENT_V0 = (
    (("TranslateX", 0.6, 4), ("Equalize", 0.8, 10)),
    ((BOX_ONLY, 0.2, 2), ("Cutout", 0.8, 8)),
    (("Sharpness", 0.0, 8), ("ShearX", 0.4, 0)),
    (("ShearY", 1.0, 2), (BOX_ONLY, 0.6, 6)),
    (("Rotate", 0.6, 10), ("Color", 1.0, 6)),
)
RANDAUGMENT_OPERATIONS = tuple(name for name in OPERATIONS if name != BOX_ONLY)


def _sample_sign(rng: np.random.Generator) -> int:
    return 1 if rng.random() < 0.5 else -1


@dataclass(frozen=True)
class AutoAugment:
    sub_policies: Sequence[Sequence[tuple[str, float, int]]] = AUTOAUGMENT_V0

    def __call__(self, annotated: AnnotatedImage, rng: np.random.Generator) -> AnnotatedImage:
        sub_policy = self.sub_policies[int(rng.integers(len(self.sub_policies)))]
        for name, probability, level in sub_policy:
            if name == BOX_ONLY or rng.random() < probability:
                magnitude = Magnitude(level / 10, _sample_sign(rng), 250, 100, probability / 3)
                annotated = OPERATIONS[name](annotated, magnitude, rng)
        return annotated


@dataclass(frozen=True)
class RandAugment:
    operations: Sequence[str] = RANDAUGMENT_OPERATIONS
    count: int = 2
    magnitude: tuple[float, float] = (10, 10)
    """Sampled uniformly from this range for each operation."""
    translation: float = 100
    probability: float = 1.0

    def __call__(self, annotated: AnnotatedImage, rng: np.random.Generator) -> AnnotatedImage:
        for _ in range(self.count):
            name = self.operations[int(rng.integers(len(self.operations)))]
            level = rng.uniform(*self.magnitude) / 10
            magnitude = Magnitude(level, _sample_sign(rng), self.translation, 40)
            if rng.random() < self.probability:
                annotated = OPERATIONS[name](annotated, magnitude, rng)
        return annotated
