"""Several trained detectors, whose detections are fused."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from detectron2.modeling import META_ARCH_REGISTRY, Backbone
from PIL import Image
from torch import Tensor, nn

from selftrain_det.config import Config
from selftrain_det.config.loading import parse_model_config
from selftrain_det.data.images import DecodedImage
from selftrain_det.data.mappers import build_inference_sample
from selftrain_det.layers.feature_cache import cache_features
from selftrain_det.modeling.box_fusion import fuse_detections
from selftrain_det.modeling.build import build_detector
from selftrain_det.modeling.derived_config import raise_detection_limit
from selftrain_det.modeling.detector import Detector
from selftrain_det.modeling.tracing import trace_with_resizing
from selftrain_det.modeling.tta import NO_TTA
from selftrain_det.structures.batches import get_output_size
from selftrain_det.structures.padded_detections import PaddedDetections
from selftrain_det.structures.samples import ImageSample
from selftrain_det.utils.errors import UserError

# Enough for the members to share a frozen network's outputs for one batch.
_SHARED_FEATURE_BYTES = 2**28

type _PredictFunction = Callable[[Detector, Sequence[ImageSample]], PaddedDetections]


class _NoBackbone(Backbone):
    def forward(self, images: Tensor) -> dict[str, Tensor]:
        return {}


@META_ARCH_REGISTRY.register()
class Ensemble(Detector):
    """Takes images at any size, and gives each member the input that it would get alone."""

    def __init__(self, cfg: Config) -> None:
        super().__init__(cfg, _NoBackbone())
        self.weights = cfg.MODEL.ENSEMBLE.WEIGHTS
        self.configs = [parse_model_config(text) for text in cfg.MODEL.ENSEMBLE.MEMBERS]
        if not self.configs or len(self.configs) != len(self.weights):
            raise UserError("An Ensemble is the result of a run with FUSION.MODELS. Set that key.")
        for member_cfg in self.configs:
            raise_detection_limit(member_cfg, cfg.TEST.DETECTIONS_PER_IMAGE)
        self.members: Any = nn.ModuleList(map(build_detector, self.configs))
        self.supports_export = all(member.supports_export for member in self.members)
        self.supports_mixed_precision = all(x.supports_mixed_precision for x in self.members)

    def optimize_for_inference(self) -> None:
        for member in self.members:
            member.optimize_for_inference()

    def forward(self, samples: Sequence[Any]) -> Any:
        if self.training:
            raise UserError(
                "An ensemble cannot be trained. Use a single model of its run, such as student."
            )
        return super().forward(samples)

    def predict(self, samples: Sequence[ImageSample]) -> PaddedDetections:
        return self.predict_with(NO_TTA.predict, samples)

    def predict_with(
        self, predict: _PredictFunction, samples: Sequence[ImageSample]
    ) -> PaddedDetections:
        """Members with frozen features see one view: each other view would cost them as much."""
        images, results = list(map(_convert_to_image, samples)), []
        with cache_features(_SHARED_FEATURE_BYTES):
            for member, cfg in zip(self.members, self.configs, strict=True):
                inputs = [build_inference_sample(image, cfg.INPUT) for image in images]
                function = NO_TTA.predict if member.has_frozen_features else predict
                results.append(function(member, inputs))
        return self.limit_detections(fuse_detections(results, self.weights))

    def trace(self, image: Tensor) -> PaddedDetections:
        pairs = zip(self.members, self.configs, strict=True)
        results = [trace_with_resizing(member, image, cfg.INPUT) for member, cfg in pairs]
        max_count = sum(member.max_detections + 1 for member in self.members)
        return fuse_detections(results, self.weights, max_count).keep_top(self.max_detections)


def _convert_to_image(sample: ImageSample) -> DecodedImage:
    pixels = sample["image"].permute(1, 2, 0).to("cpu", torch.uint8).numpy()
    return DecodedImage(Image.fromarray(pixels), get_output_size(sample)[::-1], 1)
