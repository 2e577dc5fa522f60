"""The fixed shapes of a training step, and its capture by `torch.compile`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

_MIN_BOX_CAPACITY = 128
# One process trains several stages, each with its own batch sizes. torch's default limit is 8.
_MAX_COMPILED_SHAPES = 64


@dataclass
class StaticStep:
    image_sizes: Sequence[tuple[int, int]]
    """A batch is padded to the first height and width that holds it."""
    backend: str | None = None
    """Of `torch.compile`. None runs eagerly."""

    def select_image_size(self, height: int, width: int) -> tuple[int, int]:
        sizes = (size for size in self.image_sizes if size[0] >= height and size[1] >= width)
        return next(sizes, (height, width))

    @staticmethod
    def get_box_capacity(count: int) -> int:
        """Few distinct values, since each is compiled once."""
        capacity = _MIN_BOX_CAPACITY
        while capacity < count:
            capacity *= 4
        return capacity

    def run[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        if self.backend is None:
            return function(*arguments)
        with torch._dynamo.config.patch(recompile_limit=_MAX_COMPILED_SHAPES):
            return _compile_function(function, self.backend)(*arguments)


@cache
def _compile_function(function: Callable[..., Any], backend: str) -> Callable[..., Any]:
    return torch.compile(function, backend=backend, dynamic=False)
