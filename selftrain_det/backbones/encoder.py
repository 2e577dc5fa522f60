"""A complete timm model as a pre-training backbone, with timm's state-dict keys."""

from typing import Any

import timm
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone
from torch import Tensor, nn
from torch.nn import functional as F

from selftrain_det.backbones.transformer import is_vision_transformer
from selftrain_det.backbones.weights import load_initial_weights, load_weights_strictly
from selftrain_det.config import Config
from selftrain_det.utils.errors import UserError


class _CenterTapConv(nn.Conv2d):
    """A 3x3 convolution that applies only its center tap to 1x1 feature maps.

    The other eight taps cover only padding. With 32 px images, this saves 20% of a ResNet step.
    """

    def forward(self, features: Tensor) -> Tensor:
        if features.shape[2:] != (1, 1):
            return super().forward(features)
        # This indexing keeps the gradient channels-last, like the weight.
        center_weight = self.weight.permute(0, 2, 3, 1)[:, 1, 1]
        return F.linear(features.flatten(1), center_weight, self.bias)[..., None, None]

    @staticmethod
    def can_replace(layer: nn.Module) -> bool:
        return (
            type(layer) is nn.Conv2d
            and (layer.kernel_size, layer.padding, layer.dilation) == ((3, 3), (1, 1), (1, 1))
            and (layer.groups, layer.padding_mode) == (1, "zeros")
        )


class TimmEncoder(Backbone):
    """Returns `pooled`: the (N, C) input features of the model's classifier."""

    def __init__(self, arch: str, init: str = "random", *, cifar_stem: bool = False) -> None:
        super().__init__()
        any_size = {"dynamic_img_size": True, "dynamic_img_pad": True}
        options: dict[str, Any] = any_size if is_vision_transformer(arch) else {}
        self.body: Any = timm.create_model(arch, num_classes=0, **options)
        if (weights := load_initial_weights(arch, init, num_classes=0)) is not None:
            load_weights_strictly(self.body, arch, weights, init)
        if cifar_stem:
            if not isinstance(stem := getattr(self.body, "conv1", None), nn.Conv2d):
                raise UserError(
                    f"PRETRAIN.CIFAR_STEM requires a standard ResNet, which {arch} is not."
                )
            self.body.conv1 = nn.Conv2d(3, stem.out_channels, 3, padding=1, bias=False)
            self.body.maxpool = nn.Identity()
        for layer in filter(_CenterTapConv.can_replace, self.body.modules()):
            layer.__class__ = _CenterTapConv

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        try:
            return {"pooled": self.body(images)}
        except AssertionError as error:  # timm's way to reject an input size.
            size = self.body.pretrained_cfg["input_size"][-1]
            raise UserError(
                f"MODEL.BACKBONE.ARCH does not take INPUT.SIZE {images.shape[-1]}: {error} "
                f"Set INPUT.SIZE {size}, or choose another architecture."
            ) from error


@BACKBONE_REGISTRY.register()
def build_timm_backbone(cfg: Config, input_shape: ShapeSpec | None = None) -> TimmEncoder:
    settings = cfg.MODEL.BACKBONE
    return TimmEncoder(settings.ARCH, settings.INIT, cifar_stem=cfg.PRETRAIN.CIFAR_STEM)
