"""Batches as a function of (seed, stream, step, index): the same for any workers and ranks."""

import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import batched
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch

from selftrain_det.data.process_loader import map_in_processes
from selftrain_det.structures.samples import Batches
from selftrain_det.utils.parallel import map_with_prefetch


@dataclass(frozen=True)
class Stream[Sample]:
    size: int
    """The number of items. Each is drawn once an epoch."""
    batch_size: int
    """Samples in a step, over all ranks."""
    mapper: Callable[[int, np.random.Generator], Sample]
    """Loads and augments the item with an index."""
    collate: Callable[[Sequence[Sample]], Sequence[Sample]] = list
    run_length: int = 1
    """Above 1, two items at a time alternate until each has been drawn this often."""


@dataclass(frozen=True)
class Workers:
    count: int = 0
    """0 loads in the calling thread."""
    device: torch.device | None = None
    """If given, the workers are processes, and send their batches to it. Else they are threads."""

    def map_batches[Item, Sample, Batch](
        self,
        load: Callable[[Item], Sample],
        collate: Callable[[list[Sample]], Batch],
        items: Iterable[Item],
        batch_size: int,
    ) -> Generator[Batch, None, None]:
        """A process loads a whole batch, while threads share each one."""
        with _disable_opencv_threads():
            if self.count and self.device:
                load_batch = partial(_load_batch, load, collate)
                tasks = batched(items, batch_size)
                yield from map_in_processes(load_batch, tasks, self.count, self.device)
                return
            prefetch_count = max(batch_size, 4 * self.count)
            with closing(map_with_prefetch(load, items, self.count, prefetch_count)) as samples:
                yield from (collate(list(batch)) for batch in batched(samples, batch_size))


def _load_batch(load: Callable[[Any], Any], collate: Callable[[Any], Any], items: Any) -> Any:
    return collate(list(map(load, items)))


@contextmanager
def _disable_opencv_threads() -> Iterator[None]:
    """Each worker has its own image, and a thread pool does not survive `fork`."""
    previous_thread_count = cv2.getNumThreads()
    cv2.setNumThreads(0)
    try:
        yield
    finally:
        cv2.setNumThreads(previous_thread_count)


class _Draw(NamedTuple):
    stream: str
    item: int
    entropy: list[int]


@lru_cache(maxsize=16)
def _get_epoch_order(seed: int, stream_id: int, epoch: int, size: int) -> np.ndarray:
    return np.random.default_rng([seed, stream_id, 0, epoch]).permutation(size)


def _load_draw[Sample](streams: Mapping[str, Stream[Sample]], draw: _Draw) -> tuple[str, Sample]:
    return draw.stream, streams[draw.stream].mapper(draw.item, np.random.default_rng(draw.entropy))


def _collate_step[Sample](
    streams: Mapping[str, Stream[Sample]], samples: list[tuple[str, Sample]]
) -> Batches[Sample]:
    return {
        name: stream.collate([sample for source, sample in samples if source == name])
        for name, stream in streams.items()
    }


def iterate_batches[Sample](
    streams: Mapping[str, Stream[Sample]],
    seed: int,
    steps: range,
    workers: Workers = Workers(),
    rank: int = 0,
    world_size: int = 1,
) -> Generator[Batches[Sample], None, None]:
    """Yield this rank's shard of every stream, for each step."""

    def draw_item(name: str, step: int, batch_index: int) -> _Draw:
        stream, stream_id = streams[name], zlib.crc32(name.encode())
        position = step * stream.batch_size + batch_index
        turn = position // (2 * stream.run_length) * 2 + position % 2
        epoch, offset = divmod(turn, stream.size)
        item = int(_get_epoch_order(seed, stream_id, epoch, stream.size)[offset])
        return _Draw(name, item, [seed, stream_id, 1, position])

    local_positions = [
        (name, n) for name, x in streams.items() for n in range(rank, x.batch_size, world_size)
    ]
    draws = (draw_item(name, step, index) for step in steps for name, index in local_positions)
    load, collate = partial(_load_draw, streams), partial(_collate_step, streams)
    return workers.map_batches(load, collate, draws, len(local_positions))
