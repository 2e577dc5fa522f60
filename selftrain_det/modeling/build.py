"""Builds detectors through Detectron2's registries."""

from typing import Any

from detectron2.layers import ShapeSpec
from detectron2.modeling import (
    BACKBONE_REGISTRY,
    FPN,
    META_ARCH_REGISTRY,
    GeneralizedRCNN,
    RetinaNet,
)

from selftrain_det.backbones.pyramid import build_feature_pyramid
from selftrain_det.config import Config
from selftrain_det.modeling.adapter import DetectorAdapter
from selftrain_det.modeling.detector import Detector
from selftrain_det.modeling.faster_rcnn import SparseFasterRCNN
from selftrain_det.modeling.retinanet import SparseRetinaNet
from selftrain_det.utils.errors import UserError
from selftrain_det.utils.registry import get_registered


def get_detector_class(cfg: Config) -> type[Detector]:
    """The class that describes the config's detector; for a plain model, its nearest relative."""
    architecture = _get_architecture(cfg)
    if issubclass(architecture, Detector):
        return architecture
    return SparseFasterRCNN if issubclass(architecture, GeneralizedRCNN) else Detector


def supports_masks(cfg: Config) -> bool:
    architecture: Any = _get_architecture(cfg)
    if issubclass(architecture, Detector):
        return architecture.supports_masks
    return getattr(architecture, "inference", None) is GeneralizedRCNN.inference


def _get_architecture(cfg: Config) -> type:
    """The registered class, or a faster subclass with the same weights."""
    name = cfg.MODEL.META_ARCHITECTURE
    architecture = get_registered(META_ARCH_REGISTRY, "MODEL.META_ARCHITECTURE", name)
    if architecture is GeneralizedRCNN and SparseFasterRCNN.supports_config(cfg):
        return SparseFasterRCNN
    return SparseRetinaNet if architecture is RetinaNet else architecture


def build_detector(cfg: Config, score_threshold: float | None = None) -> Detector:
    """Build on the CPU from torch's random state. `score_threshold` replaces the config's."""
    if score_threshold is not None:
        cfg = cfg.clone()
        cfg.MODEL.RETINANET.SCORE_THRESH_TEST = score_threshold
        cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST = score_threshold
    architecture = _get_architecture(cfg)
    if cfg.MODEL.MASK_ON and not supports_masks(cfg):
        raise UserError(
            f"MODEL.MASK_ON is True, but {cfg.MODEL.META_ARCHITECTURE} has no mask head. Set "
            "MODEL.META_ARCHITECTURE GeneralizedRCNN, as mask_rcnn_R50.yaml does."
        )
    is_upstream_rcnn = issubclass(architecture, GeneralizedRCNN) and not issubclass(
        architecture, Detector
    )
    if is_upstream_rcnn and (gamma := cfg.MODEL.ROI_BOX_HEAD.FOCAL_LOSS_GAMMA):
        raise UserError(
            f"MODEL.ROI_BOX_HEAD.FOCAL_LOSS_GAMMA is {gamma}, but this model's heads are "
            "Detectron2's, which use cross-entropy. Set it to 0, or use the heads of "
            "faster_rcnn_R50.yaml."
        )
    backbone = get_registered(BACKBONE_REGISTRY, "MODEL.BACKBONE.NAME", cfg.MODEL.BACKBONE.NAME)
    try:
        model = architecture(cfg)
    except (AssertionError, KeyError, ValueError) as error:
        built_in = ("selftrain_det.", "detectron2.")
        if not all(builder.__module__.startswith(built_in) for builder in (architecture, backbone)):
            raise
        raise UserError(
            f"The MODEL keys do not describe a {cfg.MODEL.META_ARCHITECTURE}: {error!r}. Check "
            "that the levels in IN_FEATURES exist, and that the anchors have one list for each."
        ) from error
    detector = model if isinstance(model, Detector) else DetectorAdapter(model)
    detector.score_threshold = score_threshold or detector.score_threshold
    detector.max_detections = cfg.TEST.DETECTIONS_PER_IMAGE
    return detector


@BACKBONE_REGISTRY.register()
def build_timm_fpn_backbone(cfg: Config, input_shape: ShapeSpec | None = None) -> FPN:
    return build_feature_pyramid(cfg.MODEL, get_detector_class(cfg).get_pyramid_levels(cfg))
