"""The interface and the registry of pseudo-label filters."""

from fvcore.common.registry import Registry

from selftrain_det.config import Config
from selftrain_det.selftraining.scores import ScoreStatistics
from selftrain_det.structures.dataset import DetectionDataset

FILTER_REGISTRY = Registry("PSEUDO_LABEL_FILTER")
"""Subclasses of `PseudoLabelFilter`, which SELFTRAIN.FILTERS selects by name."""


class PseudoLabelFilter:
    min_score = 1.0
    """The lowest score that it needs to see. An offline teacher keeps the lowest of all filters."""

    def __init__(self, cfg: Config, labeled: DetectionDataset) -> None:
        self.cfg, self.labeled = cfg, labeled

    def __call__(self, labels: DetectionDataset, statistics: ScoreStatistics) -> DetectionDataset:
        """Drop boxes with `select_boxes`, or replace `ignored`, `weights` or `ranking_scores`.

        Args:
            labels: The whole pool from an offline teacher, or a batch of views from an EMA teacher.
            statistics: Gives the pool's score histogram, which one batch cannot.
        """
        raise NotImplementedError
