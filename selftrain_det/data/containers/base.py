"""What all files that hold several images have in common."""

import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from PIL import Image

_CHECKSUM_BYTES = 2**16


class Member(NamedTuple):
    name: str
    """Its path below the container's. An empty name stands for damage to the container itself."""
    position: int = 0
    """A byte offset, a row number or a timestamp."""
    size: int = 0
    """In bytes. 0 means that it changes whenever the container does."""
    is_sampled: bool = True
    """Whether it belongs in a pool. Most frames of a video do not."""
    error: str = ""


class Container:
    """One thread at a time calls `read`. Failures raise `OSError` or `ValueError`."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def list_members(self) -> Iterator[Member]:
        raise NotImplementedError

    def read(self, member: Member) -> bytes | Image.Image:
        """An image file's content, or upright pixels."""
        raise NotImplementedError

    def compute_checksum(self, member: Member) -> int:
        """Of the container's two ends, which hold its index. Reading a member again is slow."""
        with self.path.open("rb") as file:
            head = file.read(_CHECKSUM_BYTES)
            file.seek(max(self.path.stat().st_size - _CHECKSUM_BYTES, 0))
            return zlib.crc32(head + file.read())
