"""Estimates the memory of a training step."""

import torch
from torch import Tensor, nn

from selftrain_det.engine.runtime import Runtime
from selftrain_det.modeling import Detector

_PROBE_SIZE = 64


@torch.no_grad()
def estimate_max_batch_size(detector: Detector, runtime: Runtime, image_size: int) -> int:
    """The images that fit in one forward and backward pass, from the size of the activations."""
    activation_count = 0

    def count_activations(_module: nn.Module, _inputs: object, output: object) -> None:
        nonlocal activation_count
        activation_count += output.numel() if isinstance(output, Tensor) else 0

    backbone = detector.backbone
    leaves = [m for m in backbone.modules() if not any(m.children()) and type(m) is not nn.Identity]
    handles = [leaf.register_forward_hook(count_activations) for leaf in leaves]
    backbone.eval()(next(backbone.parameters()).new_zeros(1, 3, _PROBE_SIZE, _PROBE_SIZE))
    for handle in handles:
        handle.remove()
    # With COCO's 80 classes, heads and losses hold about 400 values for each pixel.
    per_pixel = 1.5 * activation_count / _PROBE_SIZE**2 + 400
    per_image = per_pixel * image_size**2 + detector.activations_per_image
    # Weights, gradients, two optimizer moments and the moving average.
    fixed_bytes = 20 * sum(weight.numel() for weight in detector.parameters())
    available_bytes = 0.8 * runtime.get_memory_limit() - fixed_bytes
    return max(1, int(available_bytes / (per_image * runtime.dtype.itemsize)))
