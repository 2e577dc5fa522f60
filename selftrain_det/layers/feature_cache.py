"""Stores the outputs of frozen networks, by the content of their weights and their input."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from selftrain_det.utils.file_io import compute_hash

type Outputs = tuple[Tensor, ...]


@dataclass
class _Cache:
    free_bytes: int
    entries: dict[str, Outputs] = field(default_factory=dict)


_active_cache: ContextVar[_Cache | None] = ContextVar("feature_cache", default=None)


@contextmanager
def cache_features(max_bytes: int) -> Iterator[None]:
    """Within the block, a frozen network runs once for each image. An outer block's cache is kept.

    A full cache takes no more entries: training is cyclic, so eviction would make every read miss.
    """
    token = _active_cache.set(_active_cache.get() or _Cache(max_bytes))
    try:
        yield
    finally:
        _active_cache.reset(token)


class FrozenNetwork:
    """Runs `module`, whose weights change only by `load_state_dict`, through the active cache."""

    def __init__(self, module: nn.Module, settings: str = "") -> None:
        """`settings` holds whatever else the outputs depend on."""
        self._settings = settings
        self._update_fingerprint(module)
        module.requires_grad_(False).register_load_state_dict_post_hook(self._update_fingerprint)

    def _update_fingerprint(self, module: nn.Module, _incompatible_keys: object = None) -> None:
        tensors = (x.detach().cpu().contiguous().numpy() for x in module.state_dict().values())
        self._fingerprint = compute_hash(self._settings, *tensors)

    @torch.no_grad()
    def compute(self, function: Callable[[Tensor], Outputs], images: Tensor) -> Outputs:
        """`function(images)` for N x 3 x H x W images. Each output has N rows."""
        # A GPU computes the outputs faster than the host would hash the pixels.
        if (cache := _active_cache.get()) is None or not images.is_cpu or torch.jit.is_tracing():
            return function(images)
        rows, precision = [], torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
        # One image at a time, so that no result depends on what is already cached.
        for image in images.split(1):
            pixels = image.permute(0, 2, 3, 1).contiguous()
            key = compute_hash(self._fingerprint, f"{precision} {image.shape}", pixels.numpy())
            if (outputs := cache.entries.get(key)) is None:
                outputs = function(pixels.permute(0, 3, 1, 2))
                if (size := sum(x.nbytes for x in outputs)) <= cache.free_bytes:
                    cache.entries[key], cache.free_bytes = outputs, cache.free_bytes - size
            rows.append(outputs)
        return tuple(torch.cat(column) for column in zip(*rows, strict=True))
