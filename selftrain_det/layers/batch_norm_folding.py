"""Folds batch norms into the preceding convolutions, in any network."""

from collections.abc import Callable
from typing import Any

import torch
from detectron2.layers import Conv2d, FrozenBatchNorm2d
from timm.layers import BatchNormAct2d, Conv2dSame
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

# Exact types: a subclass may change the computation, such as by weight standardization.
_CONVOLUTIONS = (nn.Conv2d, Conv2d, Conv2dSame)
_NORMS = (nn.BatchNorm2d, nn.SyncBatchNorm, FrozenBatchNorm2d, BatchNormAct2d)


@torch.no_grad()
def fold_batch_norms(
    network: nn.Module, example_input: Tensor, run: Callable[[Tensor], object] | None = None
) -> None:
    """Fold norms in place, tracing `run(example_input)`; by default, `run` is `network`.

    `network` must be in evaluation mode.
    """
    for module in list(network.modules()):
        if type(module) is Conv2d and type(module.norm) in _NORMS:
            module.norm = _fold_norm(module, module.norm)
    producers = _trace_norm_producers(network, lambda: (run or network)(example_input))
    for parent in list(network.modules()):
        children = dict(parent.named_children())
        for name, norm in children.items():
            # A norm in another block may share its input with a shortcut.
            if norm in producers and producers[norm] in children.values():
                setattr(parent, name, _fold_norm(producers[norm], norm))


def _trace_norm_producers(
    network: nn.Module, run: Callable[[], object]
) -> dict[nn.Module, nn.Module]:
    """Map each norm whose input is a convolution's unmodified output to that convolution."""
    producers: dict[nn.Module, nn.Module] = {}
    last_call: list[Any] = [None, None]

    def record_convolution(convolution: nn.Module, _inputs: object, output: Tensor) -> None:
        last_call[:] = convolution, output

    def match_norm_input(norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if inputs[0] is last_call[1] and inputs[0]._version == 0:
            producers[norm] = last_call[0]

    modules = list(network.modules())
    convolutions = [module for module in modules if type(module) in _CONVOLUTIONS]
    handles = [module.register_forward_hook(record_convolution) for module in convolutions]
    handles += [m.register_forward_pre_hook(match_norm_input) for m in modules if type(m) in _NORMS]
    run()
    for handle in handles:
        handle.remove()
    return producers


def _fold_norm(convolution: Any, norm: Any) -> nn.Module:
    """Fold `norm` into `convolution` and return its replacement: timm's activation or identity."""
    statistics = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
    fused = fuse_conv_bn_weights(convolution.weight, convolution.bias, *statistics)
    convolution.weight, convolution.bias = fused
    return getattr(norm, "act", nn.Identity())
