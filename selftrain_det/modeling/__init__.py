"""Detectors behind one interface. Importing this registers them with Detectron2."""

import selftrain_det.config  # noqa: F401  Makes Detectron2 importable with any torch.
from selftrain_det.modeling import ensemble, hub_detector, point_detector  # noqa: F401
from selftrain_det.modeling.build import build_detector
from selftrain_det.modeling.detector import Detector

__all__ = ["Detector", "build_detector"]
