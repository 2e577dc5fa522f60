"""Decides whether a static training step is compiled, and falls back to eager execution."""

import logging
from collections.abc import Callable

import numpy as np
import torch
from torch import nn

from selftrain_det.config import Config
from selftrain_det.data.transforms.detection import DetectionAugmentation
from selftrain_det.modeling.detector import Detector, compute_padded_size
from selftrain_det.modeling.static_step import StaticStep
from selftrain_det.structures.dataset import DetectionDataset
from selftrain_det.utils.errors import is_out_of_memory

logger = logging.getLogger(__name__)
# Compiling takes a minute or two, so it pays only if much training remains.
_MIN_REMAINING_SECONDS = 300
# On a CPU the static step only stands in for a GPU's, so no kernels are generated.
_BACKENDS = {"cuda": "inductor", "cpu": "aot_eager"}


def build_static_step(cfg: Config, labeled: DetectionDataset, divisibility: int) -> StaticStep:
    """With the sizes of the largest labeled crop, of any crop, and of a whole image."""
    augmentation = DetectionAugmentation.from_config(cfg)
    shape = (labeled.sizes / labeled.sizes.max(axis=1, keepdims=True)).max(axis=0)[::-1]
    if augmentation.flip == "any":
        shape = np.ones(2)
    long_edge = augmentation.scale_range[1] * augmentation.work_size
    largest = np.minimum(shape * long_edge, cfg.INPUT.SIZE).round().astype(int).tolist()
    sizes = largest, [cfg.INPUT.SIZE] * 2, [cfg.INPUT.MAX_SIZE_TEST] * 2
    return StaticStep([compute_padded_size(size, divisibility) for size in sizes])


class StepCapture:
    """Controls the static steps of a module's detectors."""

    def __init__(self, module: nn.Module, device: torch.device, is_forced: bool) -> None:
        detectors = (x for x in module.modules() if isinstance(x, Detector))
        self._steps = [detector.static_step for detector in detectors if detector.static_step]
        self._backend = _BACKENDS[device.type]
        if is_forced:
            self._set_backend(self._backend)

    def start_if_profitable(self, remaining_seconds: float) -> None:
        if remaining_seconds > _MIN_REMAINING_SECONDS:
            self._set_backend(self._backend)

    def run[Result](self, compute: Callable[[], Result]) -> Result:
        """If `compute` fails while compiled, repeat it eagerly, as all later steps then are."""
        try:
            return compute()
        except Exception as error:
            if is_out_of_memory(error) or not any(step.backend for step in self._steps):
                raise
            reason = f"{type(error).__name__}: {' '.join(str(error).split()):.200}"
        self._set_backend(None)
        self._steps = []
        result = compute()
        logger.warning(f"The training step could not be compiled, so it runs eagerly ({reason}).")
        return result

    def _set_backend(self, backend: str | None) -> None:
        for step in self._steps:
            step.backend = backend
