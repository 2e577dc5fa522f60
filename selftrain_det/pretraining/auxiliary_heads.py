"""Auxiliary heads on the inner blocks of any backbone, as in Contrastive Deep Supervision."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from torch import Tensor, nn

from selftrain_det.pretraining.network import Network
from selftrain_det.utils.errors import UserError


class AuxiliaryHeads(nn.Module):
    """Computes `head_count` feature tensors of shape (N, width); the last is the backbone's."""

    def __init__(self, network: Network, head_count: int, placement: str) -> None:
        super().__init__()
        names = list(_iterate_block_names(network.backbone))
        with _capture_outputs(network, names) as outputs:
            network.run_dummy_forward()
        feature_maps = {name: output for name, output in outputs.items() if output.ndim == 4}
        map_sizes = [output.shape[2] for output in feature_maps.values()]
        blocks = select_blocks(map_sizes, head_count - 1, placement)
        self.names = [list(feature_maps)[block] for block in blocks]
        shapes = [feature_maps[name].shape for name in self.names]
        self.heads = nn.ModuleList(
            _build_head(shape[1], network.width, shape[2] / map_sizes[-1]) for shape in shapes
        )

    def forward(self, network: Network, images: Tensor) -> list[Tensor]:
        with _capture_outputs(network, self.names) as outputs:
            features = network(images)
        named_heads = zip(self.heads, self.names, strict=True)
        return [*(head(outputs[name]).mean(dim=(2, 3)) for head, name in named_heads), features]


def select_blocks(map_sizes: Sequence[int], head_count: int, placement: str) -> list[int]:
    """Return the indices of the blocks that get an auxiliary head.

    Args:
        map_sizes: The output height of each block, in forward order.
        head_count: The number of auxiliary heads, excluding the backbone's output.
        placement: A value of PRETRAIN.CDS.PLACEMENT.
    """
    candidates = list(range(len(map_sizes) - 1))
    if placement == "downsampling":
        candidates = [block for block in candidates if map_sizes[block + 1] < map_sizes[block]]
    if head_count > len(candidates):
        raise UserError(
            f"At this INPUT.SIZE the backbone supports at most {len(candidates) + 1} heads with "
            f"{placement} placement. Lower PRETRAIN.CDS.HEADS, or change PRETRAIN.CDS.PLACEMENT."
        )
    if placement == "uniform":
        return (np.arange(1, head_count + 1) * len(map_sizes) // (head_count + 1) - 1).tolist()
    start = 0 if placement == "shallow" else len(candidates) - head_count
    return candidates[start : start + head_count]


def _iterate_block_names(module: nn.Module, prefix: str = "") -> Iterator[str]:
    """Yield the names of the innermost members of sequential containers that have weights."""
    for name, child in module.named_children():
        if _is_container(child) and (
            nested := list(_iterate_block_names(child, f"{prefix}{name}."))
        ):
            yield from nested
        elif isinstance(module, nn.Sequential | nn.ModuleList) and _has_weight_layers(child):
            yield prefix + name


def _is_container(module: nn.Module) -> bool:
    has_stages = hasattr(module, "blocks") or hasattr(module, "forward_features")
    return has_stages or isinstance(module, nn.Sequential | nn.ModuleList)


def _has_weight_layers(module: nn.Module) -> bool:
    return any(isinstance(layer, nn.Conv2d | nn.Linear) for layer in module.modules())


@contextmanager
def _capture_outputs(network: Network, names: Sequence[str]) -> Iterator[dict[str, Tensor]]:
    """Yield a dictionary that forward passes fill with the named blocks' NCHW outputs."""
    outputs: dict[str, Tensor] = {}
    channels_last = getattr(getattr(network.backbone, "body", None), "output_fmt", "") == "NHWC"

    def build_hook(name: str) -> Callable[[nn.Module, object, Tensor], None]:
        def record(_module: nn.Module, _inputs: object, output: Tensor) -> None:
            outputs[name] = output.movedim(-1, 1) if channels_last else output

        return record

    blocks = {name: network.backbone.get_submodule(name) for name in names}
    handles = [block.register_forward_hook(build_hook(name)) for name, block in blocks.items()]
    try:
        yield outputs
    finally:
        for handle in handles:
            handle.remove()


def _build_head(channels: int, width: int, reduction: float) -> nn.Sequential:
    """Build one block per factor of 2 in `reduction`; each doubles the channels up to `width`."""
    layers: list[nn.Module] = []
    for remaining in reversed(range(max(1, round(math.log2(reduction))))):
        next_channels = min(2 * channels, width) if remaining else width
        for stride, out_channels in ((2, channels), (1, next_channels)):
            layers += [
                nn.Conv2d(channels, channels, 3, stride, padding=1, groups=channels, bias=False),
                nn.Conv2d(channels, out_channels, 1, bias=False),
                nn.BatchNorm2d(out_channels),
                nn.ReLU(inplace=True),
            ]
        channels = next_channels
    return nn.Sequential(*layers)
