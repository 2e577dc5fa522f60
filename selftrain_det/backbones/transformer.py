"""A plain vision transformer (ViT) of timm, as a backbone with stage outputs."""

from collections.abc import Sequence
from typing import Any

import timm
import torch
from detectron2.layers import Conv2d
from detectron2.modeling import Backbone
from timm.models import is_model_in_modules
from torch import Tensor, nn
from torch.nn import functional as F

from selftrain_det.backbones.weights import (
    load_initial_weights,
    load_weights_strictly,
    require_architecture,
)
from selftrain_det.layers.feature_cache import FrozenNetwork
from selftrain_det.structures.padded_detections import ImageSizes
from selftrain_det.utils.errors import UserError

TOKEN_STRIDE = 16
ALL_STAGES = 5
"""The value of MODEL.BACKBONE.FREEZE_AT that freezes a whole ViT."""
_STEM_CHANNELS = {"stage2": 24, "stage3": 48}
_CALIBRATION_BATCH_COUNT = 15


def is_vision_transformer(arch: str) -> bool:
    require_architecture(arch)
    return is_model_in_modules(arch, ["vision_transformer", "deit", "eva"])


class VitEncoder(nn.Module):
    """The tokens after three quarters of the blocks and after all, as one map with a stride of 16.

    Stage 1 of `freeze_at` is the patch embedding, and stages 2 to 5 are quarters of the blocks.
    """

    def __init__(self, arch: str, init: str, freeze_at: int) -> None:
        super().__init__()
        body: Any = timm.create_model(arch, num_classes=0, dynamic_img_size=True)
        self.body = body
        if (weights := load_initial_weights(arch, init, num_classes=0)) is not None:
            load_weights_strictly(body, arch, weights, init)
        self.channels, depth = 2 * body.embed_dim, len(body.blocks)
        self._block_indices = [max(3 * depth // 4 - 1, 0), depth - 1]
        if freeze_at:
            frozen_count = 1 + depth * (freeze_at - 1) // (ALL_STAGES - 1)
            for layer in self.list_pretrained_layers()[:frozen_count]:
                for weight in layer:
                    weight.requires_grad_(False)
        self.frozen = FrozenNetwork(body, arch) if freeze_at >= ALL_STAGES else None

    def list_pretrained_layers(self) -> list[list[nn.Parameter]]:
        """The embeddings and each block, for SOLVER.LAYER_DECAY."""
        layers: list[list[nn.Parameter]] = [[] for _ in range(len(self.body.blocks) + 1)]
        for name, weight in self.body.named_parameters():
            module, _, suffix = name.partition(".")
            is_final = module in ("norm", "fc_norm", "attn_pool")
            index = int(suffix.split(".")[0]) + 1 if module == "blocks" else -is_final
            layers[index].append(weight)
        return layers

    def forward(self, images: Tensor, sizes: ImageSizes | None = None) -> Tensor:
        """With `sizes`, the padding of the batch has no effect on an image's tokens."""
        if torch.jit.is_tracing() or (sizes is None and self.frozen is None):
            return self._run_body(images)
        return self._encode_unpadded(images, sizes or [(images.shape[2], images.shape[3])])

    @torch.compiler.disable  # The sizes vary, and the cache reads the pixels.
    def _encode_unpadded(self, images: Tensor, sizes: ImageSizes) -> Tensor:
        height, width = (length // TOKEN_STRIDE for length in images.shape[2:])
        grids = [tuple(-(-length // TOKEN_STRIDE) for length in size) for size in sizes]
        if set(grids) == {(height, width)}:
            return self._encode(images)
        maps = []
        for image, (rows, columns) in zip(images, grids, strict=True):
            tokens = self._encode(image[None, :, : rows * TOKEN_STRIDE, : columns * TOKEN_STRIDE])
            maps.append(F.pad(tokens, (0, width - columns, 0, height - rows)))
        return torch.cat(maps)

    def _encode(self, images: Tensor) -> Tensor:
        if self.frozen is None:
            return self._run_body(images)
        self.body.eval()
        # float16 halves the cache. It is also used without one, so that the results are the same.
        (tokens,) = self.frozen.compute(lambda x: (self._run_body(x).half(),), images)
        return tokens.float()

    def _run_body(self, images: Tensor) -> Tensor:
        if (patch_size := self.body.patch_embed.patch_size[0]) != TOKEN_STRIDE:
            size = [length // TOKEN_STRIDE * patch_size for length in images.shape[2:]]
            images = F.interpolate(images, size, mode="bilinear")
        maps = self.body.forward_intermediates(
            images, self._block_indices, norm=True, intermediates_only=True
        )
        return torch.cat(maps, dim=1).contiguous(memory_format=torch.channels_last)


class _CalibratedNorm(nn.BatchNorm2d):
    """Standardizes by the first batches' statistics: one batch may hold a single class."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, momentum=None)
        self.requires_grad_(False)

    def forward(self, features: Tensor) -> Tensor:
        if self.training and self.num_batches_tracked >= _CALIBRATION_BATCH_COUNT:  # type: ignore[operator]
            self.eval()
        return super().forward(features)


class VitBackbone(Backbone):
    """`stage4` and `stage5` are the ViT's tokens. The finer stages come from a small convolutional
    stem, since a token does not say where in its patch an edge lies."""

    def __init__(self, arch: str, names: Sequence[str], init: str, freeze_at: int) -> None:
        super().__init__()
        self.encoder = VitEncoder(arch, init, freeze_at)
        self.norm = _CalibratedNorm(self.encoder.channels)
        channels = _STEM_CHANNELS | dict.fromkeys(("stage4", "stage5"), self.encoder.channels)
        if not set(names) <= channels.keys():
            raise UserError(f"{arch} has the stage outputs {', '.join(channels)}, not {names}.")
        fine, coarse = _STEM_CHANNELS.values()
        self.stem = nn.ModuleList(
            [build_convolution(3, fine, 4, 4, padding=0), build_convolution(fine, coarse, 3, 2)]
        )
        self._out_features, self._out_feature_channels = list(names), channels
        self._out_feature_strides = {name: 2 ** int(name[-1]) for name in channels}

    def forward(self, images: Tensor, sizes: ImageSizes | None = None) -> dict[str, Tensor]:
        outputs = {"stage4": self.norm(self.encoder(images, sizes))}
        outputs["stage2"] = self.stem[0](images)
        outputs["stage3"] = self.stem[1](outputs["stage2"])
        if "stage5" in self._out_features:
            outputs["stage5"] = F.avg_pool2d(outputs["stage4"], 2)
        return {name: outputs[name] for name in self._out_features}


def build_convolution(
    in_channels: int, channels: int, size: int, stride: int = 1, **options: int
) -> Conv2d:
    """A convolution with batch norm and ReLU, padded to keep the size unless `padding` is given."""
    options.setdefault("padding", options.get("dilation", 1) * (size // 2))
    layers = {"norm": nn.BatchNorm2d(channels), "activation": F.relu_}
    return Conv2d(in_channels, channels, size, stride, bias=False, **options, **layers)
