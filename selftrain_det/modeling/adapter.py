"""Runs a plain Detectron2 meta-architecture as a `Detector`."""

from collections.abc import Sequence
from typing import Any

from detectron2.modeling import BaseMaskRCNNHead, GeneralizedRCNN, RetinaNet
from torch import Tensor, nn

from selftrain_det.modeling.detector import Detector
from selftrain_det.modeling.mask_head import adapt_mask_targets
from selftrain_det.modeling.tracing import trace_upstream_model
from selftrain_det.structures.batches import get_output_size
from selftrain_det.structures.padded_detections import MaskedDetections, PaddedDetections
from selftrain_det.structures.samples import ImageSample


class DetectorAdapter(Detector):
    """Its state dict is that of `model`, so that plain Detectron2 loads the saved weights."""

    def __init__(self, model: nn.Module) -> None:
        nn.Module.__init__(self)
        self.model: Any = model
        mask_heads = [x for x in model.modules() if isinstance(x, BaseMaskRCNNHead)]
        self._has_masks = bool(mask_heads)
        for head in mask_heads:
            head.register_forward_pre_hook(adapt_mask_targets)
        self.supports_export = isinstance(model, RetinaNet | GeneralizedRCNN)

    def __getattr__(self, name: str) -> Any:
        if name in ("backbone", "pixel_mean", "pixel_std"):
            return getattr(self.model, name)
        return super().__getattr__(name)

    def forward(self, samples: Sequence[Any]) -> Any:
        return self.model(list(samples)) if self.training else super().forward(samples)

    def predict(self, samples: Sequence[ImageSample]) -> PaddedDetections:
        if self._has_masks:
            instances = self.model.inference(list(samples), do_postprocess=False)
            detections = self.limit_detections(MaskedDetections.from_upstream(instances))
            sizes = [x.image_size for x in instances], list(map(get_output_size, samples))
            return detections.resize(*sizes)
        instances = [output["instances"] for output in self.model(list(samples))]
        return self.limit_detections(PaddedDetections.from_instances(instances))

    def trace(self, image: Tensor) -> PaddedDetections:
        return trace_upstream_model(self.model, image)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.model.state_dict(*args, **kwargs)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        weights = {key: state.pop(key) for key in list(state) if key.startswith(prefix)}
        state |= {f"{prefix}model.{key.removeprefix(prefix)}": x for key, x in weights.items()}
        super()._load_from_state_dict(state, prefix, *args)
