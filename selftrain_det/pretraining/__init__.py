"""Backbone pre-training: one module per method, with shared losses, heads and queues."""

from collections.abc import Callable

from selftrain_det.config import Config
from selftrain_det.data.classification import ClassificationDataset
from selftrain_det.pretraining.base import Pretraining
from selftrain_det.pretraining.byol import BYOL
from selftrain_det.pretraining.cds import ContrastiveDeepSupervision
from selftrain_det.pretraining.comatch import CoMatch
from selftrain_det.pretraining.maskcon import MaskCon
from selftrain_det.pretraining.simclr import SimCLR
from selftrain_det.pretraining.supervised import Classification

METHODS: dict[str, Callable[[Config, ClassificationDataset], Pretraining]] = {
    "supervised": Classification,
    "cds": ContrastiveDeepSupervision,
    "simclr": SimCLR,
    "byol": BYOL,
    "comatch": CoMatch,
    "maskcon": MaskCon,
}
"""The values of PRETRAIN.METHOD. Register a custom method here before calling `pretrain`."""
