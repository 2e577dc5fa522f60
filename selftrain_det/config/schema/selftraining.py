"""The SELFTRAIN and FUSION keys."""

from typing import Annotated, Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat

from selftrain_det.config.schema.base import (
    Fraction,
    Names,
    ProperFraction,
    Requires,
    Section,
)

type _Distortion = Literal["color", "erase", "mixup", "mosaic"]
_MATCHING = Requires("SELFTRAIN.MATCH_COUNTS above 0", lambda cfg: cfg.SELFTRAIN.MATCH_COUNTS)
_NOT_MATCHING = Requires("SELFTRAIN.MATCH_COUNTS 0", lambda cfg: not cfg.SELFTRAIN.MATCH_COUNTS)
_BAND = Requires(
    "SELFTRAIN.MATCH_COUNTS and SELFTRAIN.IGNORE_BAND above 0",
    lambda cfg: cfg.SELFTRAIN.MATCH_COUNTS and cfg.SELFTRAIN.IGNORE_BAND,
)
_OFFLINE = Requires("SELFTRAIN.ONLINE False", lambda cfg: not cfg.SELFTRAIN.ONLINE)
_ONLINE = Requires("SELFTRAIN.ONLINE True", lambda cfg: cfg.SELFTRAIN.ONLINE)
_FIXED = Requires(
    "SELFTRAIN.MATCH_COUNTS 0 and SELFTRAIN.MIXTURE_THRESHOLDS False",
    lambda cfg: not (cfg.SELFTRAIN.MATCH_COUNTS or cfg.SELFTRAIN.MIXTURE_THRESHOLDS),
)
_NORMALIZED = Requires("SELFTRAIN.NORMALIZE_LOSS True", lambda cfg: cfg.SELFTRAIN.NORMALIZE_LOSS)


class SelfTrain(Section):
    TEACHER: str = ""
    """A finished run or an upstream Detectron2 model to use instead of training a teacher."""
    LABELS: str = ""
    """A complete label store to use instead of labeling the pool."""
    START: Literal["init", "teacher"] = "init"
    """The student starts from `MODEL.BACKBONE.INIT`, or from the teacher's weights."""
    MAX_ITER: NonNegativeInt = 0
    """Steps of the student, over all rounds; 0 means `SOLVER.MAX_ITER`."""
    ROUNDS: NonNegativeInt = 1
    """Each round's student labels the pool for the next. With 0, only the teacher is trained."""
    ONLINE: bool = False
    """An EMA teacher labels a weak view of each batch. It needs `START teacher` and
    `SOLVER.EMA_DECAY`."""
    STRONG_VIEW: Annotated[tuple[_Distortion, ...], _ONLINE] = ()
    """What the student's view has beyond `INPUT.AUGMENT`: `color` jitter and blur, `erase` for up
    to three rectangles of noise, `mixup` of every image, and one `mosaic` for four images."""
    FILTERS: Names = ()
    """Names of custom pseudo-label filters, which run before the built-in ones."""
    ONE_CLASS: bool = False
    """Cross-class NMS at 0.5 IoU. Classes that overlap so in a labeled image are exempt."""
    CAP_COUNTS: Annotated[bool, _OFFLINE] = False
    """If an image has more boxes of a class than any labeled image, the surplus is background, and
    its best score is subtracted from the others': false positives cluster on a few images. Classes
    with over five boxes in a labeled image are exempt."""
    THRESHOLD: Fraction = 0.5
    """The minimum score of a pseudo box."""
    FULL_WEIGHT_SCORE: Annotated[Fraction, _FIXED] = 0.0
    """If above `THRESHOLD`, a box's weight rises from 0 at that score to 1 at this one."""
    MIXTURE_THRESHOLDS: Annotated[bool, _NOT_MATCHING] = False
    """Raise each class's threshold by fitting two Gaussians to its scores."""
    MATCH_COUNTS: NonNegativeFloat = 0.0
    """Above 0, raise each class's threshold until the pool has at most this multiple of the labeled
    set's boxes per image."""
    SHRINK_COUNTS: Annotated[bool, _MATCHING] = False
    """Shrink those boxes per image toward the classes' mean, as far as sampling noise explains
    their spread."""
    IGNORE_BAND: Annotated[NonNegativeFloat, _MATCHING] = 0.0
    """The next boxes by score, this multiple of the matched count, are ignore regions."""
    SOFT_BAND: Annotated[bool, _BAND] = False
    """The band's boxes are objects instead, with a weight that falls from 1 to 0 by rank and scales
    their class target and box loss. Rejected boxes above `THRESHOLD` are hard negatives, which
    `INPUT.OBJECT_CROPS` also visits."""
    FLIP: bool = False
    """Test-time augmentation (TTA) of the teacher over the flips of `INPUT.RANDOM_FLIP`."""
    SHIFT: bool = False
    """If flips give fewer than four TTA views, add views shifted by a few pixels."""
    ZOOM: bool = False
    """Add four TTA views at 0.8 to 1.25 times the size."""
    AUGMENT: Annotated[bool, _OFFLINE] = True
    """If False, pool images are only flipped and cropped, and are resampled as in inference."""
    WHOLE_IMAGES: Annotated[bool, _OFFLINE] = False
    """The student sees pool images exactly as in inference, so that it reuses the frozen features
    from labeling. This replaces `AUGMENT`."""
    ALPHA: NonNegativeFloat = 1.0
    """The weight of the pseudo-label loss."""
    BOX_LOSS_WEIGHT: NonNegativeFloat = 1.0
    """The weight of box regression within that loss."""
    NORMALIZE_LOSS: bool = True
    """Rescale the pseudo-label loss to the running mean of the labeled loss."""
    NORMALIZER_DECAY: Annotated[ProperFraction, _NORMALIZED] = 0.9997
    """The decay of the running means."""
    PSEUDO_RATIO: PositiveFloat = 1.0
    """Pool images in a step for each labeled one."""
    CONTROL: bool = False
    """Also train the student's recipe on the labeled images alone, with at least its compute."""
    GUARD: bool = False
    """Keep the last good model if the pseudo boxes per image collapse, grow or drift in class."""


class Fusion(Section):
    MODELS: Names = ()
    """Finished runs on the same classes. The teacher is their fusion with the model that this
    config trains, which is then called `base`."""
    WEIGHTS: tuple[NonNegativeFloat, ...] = ()
    """The weight of the base model, and then those of `MODELS`."""
