"""Pseudo-label filters: which of a teacher's boxes are objects, ignore regions or background."""

from selftrain_det.config import Config
from selftrain_det.selftraining.filters.base import FILTER_REGISTRY, PseudoLabelFilter
from selftrain_det.selftraining.filters.count_cap import CountCap
from selftrain_det.selftraining.filters.cross_class_nms import CrossClassNms
from selftrain_det.selftraining.filters.mixture import MixtureThreshold
from selftrain_det.selftraining.filters.thresholds import (
    CountMatching,
    ScoreThreshold,
    SoftCountMatching,
    SoftThreshold,
)
from selftrain_det.selftraining.scores import ScoreStatistics, compute_dataset_statistics
from selftrain_det.structures.dataset import DetectionDataset
from selftrain_det.utils.registry import get_registered

__all__ = ["FILTER_REGISTRY", "PseudoLabelFilter", "apply_filters", "build_filters"]


def build_filters(cfg: Config, labeled: DetectionDataset) -> list[PseudoLabelFilter]:
    """The custom filters, and then the built-in ones that the SELFTRAIN keys select."""
    settings = cfg.SELFTRAIN
    classes = [get_registered(FILTER_REGISTRY, "SELFTRAIN.FILTERS", x) for x in settings.FILTERS]
    if settings.ONE_CLASS:
        classes.append(CrossClassNms)
    if settings.CAP_COUNTS:
        classes.append(CountCap)
    matching = SoftCountMatching if settings.SOFT_BAND else CountMatching
    is_soft = settings.FULL_WEIGHT_SCORE > settings.THRESHOLD
    threshold: type[PseudoLabelFilter] = SoftThreshold if is_soft else ScoreThreshold
    if settings.MIXTURE_THRESHOLDS:
        threshold = MixtureThreshold
    classes.append(matching if settings.MATCH_COUNTS else threshold)
    return [filter_class(cfg, labeled) for filter_class in classes]


def get_min_score(filters: list[PseudoLabelFilter]) -> float:
    """No filter needs the boxes below this score."""
    return min(pseudo_label_filter.min_score for pseudo_label_filter in filters)


def apply_filters(
    filters: list[PseudoLabelFilter],
    labels: DetectionDataset,
    statistics: ScoreStatistics = compute_dataset_statistics,
) -> DetectionDataset:
    for pseudo_label_filter in filters:
        labels = pseudo_label_filter(labels, statistics)
    return labels
