"""Any timm model with stage outputs, as a Detectron2 backbone."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import timm
import torch
from detectron2.modeling import Backbone
from torch import Tensor, nn
from torch.nn import functional as F

from selftrain_det.backbones.weights import (
    load_initial_weights,
    load_weights_strictly,
    require_architecture,
)
from selftrain_det.utils.errors import UserError


class TimmBackbone(Backbone):
    """Returns NCHW feature maps `stage2` to `stage5`, where stage n has a stride of 2**n.

    Args:
        arch: A timm architecture.
        names: The stages to return; by default, all from `stage2`. Later stages are not built.
        init: A value of MODEL.BACKBONE.INIT.
    """

    def __init__(self, arch: str, names: Sequence[str] = (), init: str = "random") -> None:
        super().__init__()
        require_architecture(arch)
        stages = _find_stage_indices(arch)
        names = names or [name for name in stages if name != "stage1"]
        if not set(names) <= stages.keys():
            raise UserError(
                f"{arch} has the stage outputs {', '.join(stages) or '(none)'}, but "
                f"{', '.join(names)} are required. Choose another MODEL.BACKBONE.ARCH."
            )
        self.names = list(names)
        indices = tuple(stages[name] for name in names)
        self.body = _create_feature_extractor(arch, out_indices=indices)
        if (weights := load_initial_weights(arch, init, features_only=True)) is not None:
            load_weights_strictly(self.body, arch, weights, init)
        self._drop_unused_blocks()
        feature_info = self.body.feature_info
        self._out_features = self.names
        self._out_feature_channels = dict(zip(names, feature_info.channels(), strict=True))
        self._out_feature_strides = dict(zip(names, feature_info.reduction(), strict=True))
        self._channels_last_output = getattr(self.body, "output_fmt", "NCHW") == "NHWC"
        self._size_multiple, self._has_fixed_size = 1, False
        if not self._accepts_size(96, 160):
            self._size_multiple = size = timm.get_pretrained_cfg_value(arch, "input_size")[-1]  # type: ignore[index]
            self._has_fixed_size = not self._accepts_size(size, 2 * size)
            if self._has_fixed_size and not self._accepts_size(size, size):
                raise UserError(
                    f"The stages of {arch} do not have the strides 4 to 32 that a feature pyramid "
                    "needs. Choose another MODEL.BACKBONE.ARCH."
                )

    @torch.no_grad()
    def _accepts_size(self, height: int, width: int) -> bool:
        """Whether each stage of an image of this size has its stride."""
        self.eval()
        try:
            outputs = self._run_body(torch.zeros(1, 3, height, width))
        except (AssertionError, RuntimeError):
            return False
        finally:
            self.train()
        strides = self._out_feature_strides.values()
        return [x.shape[2:] for x in outputs] == [(height / n, width / n) for n in strides]

    def list_pretrained_layers(self) -> list[list[nn.Parameter]]:
        """For SOLVER.PRETRAINED_LR_FACTOR."""
        return [list(self.parameters())]

    def _drop_unused_blocks(self) -> None:
        # timm prunes most families itself; EfficientNets and MobileNets keep every block.
        module_path = self.body.feature_info.module_name()[-1].split(".")
        blocks = getattr(self.body, "blocks", None)
        if module_path[0] == "blocks" and isinstance(blocks, nn.Sequential):
            self.body.blocks = self.body.blocks[: int(module_path[1]) + 1]

    def forward(self, images: Tensor, _sizes: object = None) -> dict[str, Tensor]:
        outputs = self._run_body(images) if self._size_multiple == 1 else self._run_padded(images)
        return dict(zip(self.names, outputs, strict=True))

    def _run_body(self, images: Tensor) -> list[Tensor]:
        outputs = self.body(images)
        return [x.permute(0, 3, 1, 2) for x in outputs] if self._channels_last_output else outputs

    def _run_padded(self, images: Tensor) -> list[Tensor]:
        """For a network whose attention needs a multiple of its training size, or exactly that."""
        (count, _, height, width), size = images.shape, self._size_multiple
        rows, columns = ((length + size - 1) // size for length in (height, width))
        images = F.pad(images, (0, columns * size - width, 0, rows * size - height))
        if self._has_fixed_size:
            windows = images.reshape(count, 3, rows, size, columns, size).permute(0, 2, 4, 1, 3, 5)
            outputs = [
                x.reshape(count, rows, columns, *x.shape[1:]).permute(0, 3, 1, 4, 2, 5)
                for x in self._run_body(windows.flatten(0, 2))
            ]
            outputs = [x.flatten(4).flatten(2, 3) for x in outputs]
        else:
            outputs = self._run_body(images)
        pairs = zip(outputs, self._out_feature_strides.values(), strict=True)
        return [x[..., : height // stride, : width // stride] for x, stride in pairs]


def _create_feature_extractor(arch: str, **options: Any) -> Any:
    if arch.startswith("swin"):  # By default, Swin accepts only its training image size.
        options["strict_img_size"] = False
    return timm.create_model(arch, features_only=True, **options)


def _find_stage_indices(arch: str) -> dict[str, int]:
    """Map each stage name to timm's index of the last output with that stride."""
    with suppress(RuntimeError, AssertionError, TypeError), torch.random.fork_rng(devices=[]):
        strides = _create_feature_extractor(arch).feature_info.reduction()
        return {f"stage{stride.bit_length() - 1}": index for index, stride in enumerate(strides)}
    return {}
