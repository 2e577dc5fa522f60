"""The PRETRAIN keys."""

from typing import Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat

from selftrain_det.config.schema.base import Fraction, PositiveInt, Section

ViewName = Literal[
    "crop", "weak", "colour", "moco", "simclr", "simclr_cifar", "byol_1", "byol_2", "shift",
    "shift_cutout", "shift_colour", "randaugment", "autoaugment", "perspective", "perspective_moco",
]  # fmt: skip
type _Evaluation = Literal["knn", "recall", "linear", "finetune"]


class Cds(Section):
    HEADS: PositiveInt = 4
    """Embeddings, including the backbone's own output."""
    PLACEMENT: Literal["downsampling", "uniform", "shallow", "deep"] = "downsampling"
    """Which blocks get an auxiliary head."""
    WEIGHT: NonNegativeFloat = 0.1
    """The weight of the contrastive losses."""
    DEEP_SUPERVISION: NonNegativeFloat = 0.0
    """In `supervised`, the weight of a classifier on each auxiliary head."""


class Distill(Section):
    TEACHER: str = ""
    """A finished `supervised` or `cds` run to distill."""
    TEMPERATURE: PositiveFloat = 3.0
    """The temperature of logit distillation."""
    EMBEDDING_WEIGHT: NonNegativeFloat = 0.1
    """The weight of embedding distillation, in `cds`."""


class CoMatch(Section):
    ALPHA: Fraction = 0.9
    """The fraction of a pseudo-label that is not smoothed by the memory."""
    THRESHOLD: Fraction = 0.95
    """The minimum confidence of a pseudo-label."""
    GRAPH_THRESHOLD: Fraction = 0.8
    """The minimum similarity of an edge of the pseudo-label graph."""
    UNLABELED_WEIGHT: NonNegativeFloat = 1.0
    """The weight of the pseudo-label loss."""
    GRAPH_WEIGHT: NonNegativeFloat = 1.0
    """The weight of the graph loss."""
    ALIGNMENT: NonNegativeInt = 32
    """Batch means that distribution alignment averages; 0 turns it off."""
    HARD_LABELS: bool = False
    """One-hot pseudo-labels, as in FixMatch."""


class MaskCon(Section):
    MODE: Literal["maskcon", "grafit", "coins"] = "maskcon"
    """The loss that uses the labels."""
    WEIGHT: Fraction = 0.5
    """Its weight. MoCo's loss has the weight `1 - WEIGHT`."""
    AFFINITY_TEMPERATURE: PositiveFloat = 0.05
    """The temperature of MaskCon's soft targets."""


class Pretrain(Section):
    METHOD: str = ""
    """`supervised`, `cds`, `simclr`, `byol`, `comatch`, `maskcon`, or another key of `METHODS`."""
    VIEWS: tuple[ViewName, ...] = ("crop",)
    """The augmentation of each view."""
    CIFAR_STEM: bool = False
    """A 3 x 3 stem with no pooling, for 32 px images. Such a backbone cannot start a detector."""
    COARSE: bool = False
    """Train on the coarse labels of coarse/fine directories. Evaluation uses the fine ones."""
    SUPCON: bool = False
    """In `simclr` and `cds`, images with the same label are positives too."""
    TEMPERATURE: PositiveFloat = 0.1
    """The temperature of the contrastive loss."""
    HIDDEN: NonNegativeInt = 0
    """The hidden width of the projection head; 0 means the backbone's width."""
    EMBEDDING: PositiveInt = 128
    """Its output width."""
    MOMENTUM: Fraction = 0.99
    """The momentum network's decay in `byol`, `maskcon` and `comatch`, where 0 means none."""
    QUEUE: PositiveInt = 8192
    """Entries in the queue of `maskcon`, and in the memory and queue of `comatch`."""
    UNLABELED_RATIO: PositiveFloat = 1.0
    """Unlabeled images in a step for each labeled one, in `comatch` and semi-supervised `cds`."""
    EVALUATE: tuple[_Evaluation, ...] = ("knn", "recall", "linear")
    """The evaluations of the backbone's features."""
    PROBE_LENGTH: PositiveFloat = 0.1
    """Steps of the linear probe and of fine-tuning, as a multiple of `SOLVER.MAX_ITER`."""
    CDS: Cds
    DISTILL: Distill
    COMATCH: CoMatch
    MASKCON: MaskCon
