"""One of N parts of a job that runs with no coordinator."""

import zlib
from dataclasses import dataclass
from typing import Self

from selftrain_det.utils.errors import UserError


@dataclass(frozen=True)
class Shard:
    index: int = 0
    count: int = 1

    @classmethod
    def parse(cls, text: str) -> Self:
        index, _, count = text.partition("/")
        if not (index.isdecimal() and count.isdecimal() and int(index) < int(count)):
            raise UserError(f"--shard is {text!r}. Write I/N with I from 0 to N - 1, as in 0/4.")
        return cls(int(index), int(count))

    def split(self, index: int, count: int) -> Self:
        return type(self)(self.index + self.count * index, self.count * count)

    def __contains__(self, name: str) -> bool:
        """By the hash of its name, so that an image keeps its shard when others are added."""
        return zlib.crc32(name.encode()) % self.count == self.index

    def __str__(self) -> str:
        return f"shard-{self.index}-of-{self.count}"
