"""The SOLVER, TEST, JOINT and STUDY keys."""

from typing import Annotated, Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat

from selftrain_det.config.schema.base import (
    Fraction,
    ImageSize,
    Names,
    PositiveFraction,
    PositiveInt,
    Requires,
    Section,
)
from selftrain_det.config.schema.data import AugmentationLevel

type _Scheduler = Literal["WarmupCosineLR", "WarmupMultiStepLR", "FixMatchCosineLR"]
type _StudyMethod = Literal["supervised", "selftrain", "joint", "joint+selftrain"]
_MULTI_STEP = Requires(
    "SOLVER.LR_SCHEDULER_NAME WarmupMultiStepLR",
    lambda cfg: cfg.SOLVER.LR_SCHEDULER_NAME == "WarmupMultiStepLR",
)
_SGD = Requires("SOLVER.OPTIMIZER sgd", lambda cfg: cfg.SOLVER.OPTIMIZER == "sgd")


class Amp(Section):
    ENABLED: bool = True
    """Train and label in mixed precision, where the hardware has it natively."""
    INT8: bool = True
    """With `ENABLED`, an x86 CPU labels in 8-bit integers."""


class ClipGradients(Section):
    ENABLED: bool = True
    """Clip the gradient."""
    CLIP_TYPE: Literal["norm", "value"] = "norm"
    """Clip the L2 norm over all parameters, or each value."""
    CLIP_VALUE: PositiveFloat = 35.0
    """The maximum norm or value."""


class Solver(Section):
    OPTIMIZER: Literal["sgd", "adamw", "lars"] = "sgd"
    """The optimizer."""
    IMS_PER_BATCH: PositiveInt = 256
    """Labeled images in a step, over all processes. A student's unlabeled ones are additional."""
    MICRO_BATCH: NonNegativeInt = 0
    """Images of a stream in one forward pass; 0 derives it from the device's memory."""
    BASE_LR: PositiveFloat = 0.32
    """The peak learning rate."""
    PRETRAINED_LR_FACTOR: PositiveFloat = 1.0
    """The factor on the learning rate of a timm backbone or a hub detector."""
    LAYER_DECAY: PositiveFraction = 1.0
    """Each block of a ViT backbone has this fraction of the next one's learning rate."""
    MAX_ITER: PositiveInt = 120_000
    """Training steps; in self-training, the teacher's."""
    MOMENTUM: Fraction = 0.9
    """The momentum, or AdamW's first beta."""
    NESTEROV: Annotated[bool, _SGD] = False
    """Use Nesterov momentum."""
    WEIGHT_DECAY: NonNegativeFloat = 0.0001
    """Biases and normalization layers are not decayed."""
    LR_SCHEDULER_NAME: _Scheduler = "WarmupCosineLR"
    """The schedule after the linear warm-up."""
    STEPS: Annotated[tuple[NonNegativeInt, ...], _MULTI_STEP] = (30_000,)
    """The steps at which the learning rate drops."""
    GAMMA: Annotated[PositiveFloat, _MULTI_STEP] = 0.1
    """The factor of each drop."""
    WARMUP_ITERS: NonNegativeInt = 1000
    """Warm-up steps."""
    WARMUP_FACTOR: Fraction = 0.01
    """The first step's learning rate, as a fraction of `BASE_LR`."""
    EMA_DECAY: Fraction = 0.0
    """Above 0, the saved model is an exponential moving average of the weights."""
    STATIC_SHAPES: Literal["auto"] | bool = "auto"
    """The GPU's path: fixed shapes and loader processes. True forces it, and always compiles it."""
    CHECKPOINT_PERIOD: PositiveInt = 5000
    """Steps between checkpoints."""
    CHECKPOINT_SECONDS: NonNegativeFloat = 120.0
    """The maximum time between checkpoints."""
    AMP: Amp
    CLIP_GRADIENTS: ClipGradients


class Test(Section):
    EVAL_PERIOD: NonNegativeInt = 0
    """Steps between evaluations during training, logged as `bbox/AP`; 0 means none."""
    OPERATING_THRESHOLD: Fraction = 0.3
    """The score from which a box counts. Training sets it to the best F1 on the validation data."""
    DETECTIONS_PER_IMAGE: PositiveInt = 100
    """The detection limit. Training raises it if an image has more than 100 objects."""


class Joint(Section):
    DATA: Names = ()
    """Class directories to classify on the detector's backbone while it trains."""
    WEIGHT: NonNegativeFloat = 0.2
    """The weight of the classification loss."""
    RATIO: PositiveFloat = 1.0
    """Classified images in a step for each labeled one."""
    SIZE: ImageSize = 224
    """Their height and width."""


class Study(Section):
    INITS: Names = ()
    """Values of `MODEL.BACKBONE.INIT`. An empty axis takes the config's value."""
    AUGMENTS: tuple[AugmentationLevel, ...] = ()
    """Values of `INPUT.AUGMENT`."""
    LABEL_FRACTIONS: tuple[PositiveFraction, ...] = ()
    """Values of `DATASETS.LABEL_FRACTION`."""
    SEEDS: tuple[int, ...] = ()
    """Values of `SEED`."""
    METHODS: tuple[_StudyMethod, ...] = ("supervised", "selftrain")
    """The pipelines of each cell."""
    RECIPES: Names = ()
    """Configs that replace the method `selftrain`. Each adds the keys that its own file sets."""
    LENGTHS: tuple[PositiveFloat, PositiveFloat, PositiveFloat, PositiveFloat] = (1.0,) * 4
    """The lengths of S1 to S4, as multiples of `SOLVER.MAX_ITER`."""
