"""An object-detection model of `transformers`, as a function from images to object queries."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import box_convert

from selftrain_det.backbones.weights import explain_download_error
from selftrain_det.config.schema.model import Hub
from selftrain_det.layers.feature_cache import FrozenNetwork, Outputs
from selftrain_det.utils.errors import UserError


class _Description(TypedDict):
    """The content of MODEL.HUB.DESCRIPTION."""

    config: dict[str, Any]
    mean: list[float]
    std: list[float]
    fixed_size: list[int] | None


class Queries(NamedTuple):
    states: Tensor
    """N x Q x D outputs of the decoder."""
    probabilities: Tensor
    """N x Q x K, for the classes that the network was trained on."""
    boxes: Tensor
    """N x Q x 4 corners, as fractions of the image's width and height."""


@contextmanager
def _load_from_hub(name: str) -> Iterator[Any]:
    """Yield `transformers`, which takes seconds to import, without progress bars and reports."""
    import transformers
    from transformers.utils import logging

    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with explain_download_error(name):
            yield transformers
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()


def describe_hub_network(name: str) -> str:
    """The value of MODEL.HUB.DESCRIPTION for a repository or a directory."""
    if not name:
        raise UserError("MODEL.HUB.NAME is empty. Name one, such as facebook/detr-resnet-50.")
    with _load_from_hub(name) as transformers:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if type(config) not in transformers.MODEL_FOR_OBJECT_DETECTION_MAPPING:
            raise UserError(f"{name} is a {config.model_type} model, not an object detector.")
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    size, is_normalized = processor.size, processor.do_normalize
    description = _Description(
        config=json.loads(config.to_json_string(use_diff=False)),
        mean=list(processor.image_mean) if is_normalized else [0] * 3,
        std=list(processor.image_std) if is_normalized else [1] * 3,
        fixed_size=[size["height"], size["width"]] if size.get("height") else None,
    )
    return json.dumps(description, sort_keys=True)


class HubNetwork(nn.Module):
    """Takes RGB images from 0 to 255. Without `pretrained`, nothing is downloaded."""

    mean: Tensor
    std: Tensor

    def __init__(self, settings: Hub, *, pretrained: bool) -> None:
        super().__init__()
        text = settings.DESCRIPTION or describe_hub_network(settings.NAME)
        description: _Description = json.loads(text)
        self.size, self.fixed_size = settings.SIZE, description["fixed_size"]
        for name, values in (("mean", description["mean"]), ("std", description["std"])):
            self.register_buffer(name, 255.0 * torch.tensor(values).view(3, 1, 1), False)
        # A config may name an attention kernel to download, which would be remote code.
        options = {"trust_remote_code": False, "attn_implementation": "eager"}
        with _load_from_hub(settings.NAME) as transformers:
            loader = transformers.AutoModelForObjectDetection
            config = transformers.AutoConfig.for_model(**description["config"])
            self.model = (
                loader.from_pretrained(settings.NAME, use_safetensors=True, **options)
                if pretrained
                else loader.from_config(config, **options)
            ).float()
        _replace_frozen_norms(self.model)
        self.state_size: int = getattr(config, "d_model", None) or config.hidden_size
        self.class_count: int = config.num_labels
        self.frozen = (
            None if settings.FINE_TUNE else FrozenNetwork(self.model, f"{self.size}{text}")
        )

    def list_pretrained_layers(self) -> list[list[nn.Parameter]]:
        return [list(self.model.parameters())]

    def forward(self, images: Tensor) -> Queries:
        # Also in fine-tuning: a few images give no usable batch statistics.
        self.model.eval()
        return Queries(
            *(self.frozen.compute(self.run, images) if self.frozen else self.run(images))
        )

    def run(self, images: Tensor) -> Outputs:
        """`forward` without the cache."""
        lengths = torch._shape_as_tensor(images)[2:]
        scaled = (lengths * self.size / lengths.max()).round().long().clamp(min=32)
        size: Any = self.fixed_size or [scaled[0], scaled[1]]
        pixels = (
            F.interpolate(images, size, mode="bilinear", antialias=True) - self.mean
        ) / self.std
        outputs = self.model(pixel_values=pixels)
        logits, query_count = outputs.logits, outputs.logits.shape[1]
        # DETR has a softmax with a last class for background, and its successors have sigmoids.
        has_background = logits.shape[2] > self.class_count
        probabilities = logits.softmax(dim=2)[..., :-1] if has_background else logits.sigmoid()
        boxes = box_convert(outputs.pred_boxes, "cxcywh", "xyxy").clamp(0, 1)
        return outputs.last_hidden_state[:, -query_count:], probabilities, boxes


def _replace_frozen_norms(model: nn.Module) -> None:
    """torch's own batch norm is one kernel instead of several, and inference can fold it."""
    for parent in list(model.modules()):
        for name, layer in parent.named_children():
            if type(layer).__name__.endswith("FrozenBatchNorm2d"):
                norm = nn.BatchNorm2d(len(layer.state_dict()["weight"])).requires_grad_(False)
                norm.load_state_dict(layer.state_dict())
                setattr(parent, name, norm.eval())
