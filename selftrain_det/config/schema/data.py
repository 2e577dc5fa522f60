"""The INPUT, DATASETS and DATALOADER keys."""

from typing import Annotated, Literal, get_args

from pydantic import Field, NonNegativeInt

from selftrain_det.config.schema.base import (
    Fraction,
    ImageSize,
    Names,
    PositiveFraction,
    ProperFraction,
    Section,
)

AugmentationLevel = Literal["S1", "S2", "S3", "S4"]
FlipMode = Literal["none", "horizontal", "vertical", "any"]
RandAugmentOperation = Literal[
    "Identity", "AutoContrast", "Equalize", "Invert", "Posterize", "Solarize", "SolarizeAdd",
    "Color", "Contrast", "Brightness", "Sharpness", "Cutout", "Rotate", "ShearX", "ShearY",
    "TranslateX", "TranslateY",
]  # fmt: skip
type _Operations = tuple[Literal[RandAugmentOperation, "BoxOnlyTranslateY"], ...]
type _Magnitude = Annotated[float, Field(ge=0, le=20)]
type _Scale = Annotated[float, Field(ge=0.01, le=100)]


class RandAugment(Section):
    OPS: Annotated[_Operations, Field(min_length=1)] = get_args(RandAugmentOperation)
    """The operations of S4."""
    COUNT: NonNegativeInt = 2
    """Operations for each image."""
    MAGNITUDE: tuple[_Magnitude, _Magnitude] = (10.0, 10.0)
    """The range that each operation's magnitude is drawn from."""


class Input(Section):
    FORMAT: Literal["RGB", "BGR"] = "RGB"
    """The model's channel order. Most of Detectron2's own backbones take `BGR`."""
    INTENSITY_RANGE: tuple[float, float] | tuple[Literal["dtype"]] | tuple[()] = ()
    """The values that become black and white in 16-bit and float images. If empty, training derives
    them from the data. `dtype` means 0 to 65535, or 0 to 1, with any fourth band as alpha."""
    AUGMENT: AugmentationLevel = "S4"
    """The augmentation level."""
    SIZE: ImageSize = 640
    """The maximum height and width of a training image."""
    WORK_SIZE: NonNegativeInt = 0
    """The longer edge of an image at scale 1; 0 means `SIZE`. Above `SIZE`, training uses crops."""
    MIN_SIZE_TEST: NonNegativeInt = 0
    """The shorter edge in inference; 0 means `MAX_SIZE_TEST`."""
    MAX_SIZE_TEST: NonNegativeInt = 0
    """The limit of the longer edge in inference; 0 means `WORK_SIZE`."""
    TILE_SCALE: Annotated[float, Field(ge=0, le=8)] = 0.0
    """Above 0, images are resized by this factor and processed in tiles of `WORK_SIZE`."""
    TILE_COUNT: NonNegativeInt = 0
    """The mean number of tiles in a labeled image, for estimates of cost. Training derives it."""
    SCALE_RANGE: tuple[_Scale, _Scale] | tuple[()] = ()
    """The range of scale jitter. If empty, the level's."""
    RANDOM_FLIP: FlipMode = "horizontal"
    """`any` allows all eight flips and quarter turns."""
    OBJECT_CROPS: Fraction = 0.0
    """The fraction of crops that are placed over a box."""
    MIN_VISIBILITY: Fraction = 0.0
    """A box with less than this fraction of its area in the crop is an ignore region."""
    MIXUP: Fraction = 0.0
    """The fraction of samples that are averaged with another, keeping the boxes of both."""
    VIEWS_PER_IMAGE: NonNegativeInt = 0
    """Above 0, training repeats this many augmented views of each image, so that a frozen backbone
    runs once for each."""
    RANDAUGMENT: RandAugment


class Datasets(Section):
    TRAIN: Names = ()
    """The labeled datasets."""
    TEST: Names = ()
    """The validation datasets."""
    UNLABELED: Names = ()
    """The sources of unlabeled images. If empty, training is supervised."""
    UNLABELED_LIMIT: NonNegativeInt = 0
    """The size of a seeded sample of the unlabeled images; 0 takes all."""
    LABEL_FRACTION: PositiveFraction = 1.0
    """A seeded fraction of the labeled images, the same for every stage."""
    SPLIT_FILES: Names = ()
    """Published splits, with `{fold}` for `SEED` and `{percent}` for `LABEL_FRACTION`. The first
    that exists selects the labeled images, in place of the seeded draw."""
    IMAGES: str = ""
    """The directory of the labeled images, if it is not their format's usual one."""
    HOLD_OUT: ProperFraction = 0.0
    """With no validation data, the fraction of the labeled images that is held out as such."""


class Dataloader(Section):
    NUM_WORKERS: Annotated[int, Field(ge=-1)] = -1
    """Loader threads, or on a GPU processes; -1 derives them from the number of cores."""
    FILTER_EMPTY_ANNOTATIONS: Literal[False] = False
    """Images with no box are trained on as background."""
