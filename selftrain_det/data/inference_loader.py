"""Loads image files for inference, in threads or processes."""

from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from selftrain_det.config.schema.data import Input
from selftrain_det.data.images import UnreadableImageError
from selftrain_det.data.loader import Workers
from selftrain_det.data.mappers import build_inference_sample, read_for_inference
from selftrain_det.structures.batches import collate_images
from selftrain_det.structures.samples import ImageSample

_FILES_PER_TASK = 16

type _Loaded = tuple[int, ImageSample | UnreadableImageError]
type _Task = tuple[list[int], Sequence[ImageSample], list[tuple[int, UnreadableImageError]]]


def load_files(
    files: Iterable[tuple[int, Path]], count: int, settings: Input, workers: Workers
) -> Generator[_Loaded, None, None]:
    """Yield the sample or the error for each of `count` pairs of an index and a path."""
    load = partial(_load_file, settings)
    # Starting processes does not pay for few files, and images that keep their size are large.
    if not (workers.device and settings.MIN_SIZE_TEST and count > _FILES_PER_TASK):
        with closing(Workers(workers.count).map_batches(load, list, files, 1)) as batches:
            yield from (loaded for (loaded,) in batches)
        return
    workers = replace(workers, count=min(workers.count, count // _FILES_PER_TASK))
    with closing(workers.map_batches(load, _collate_task, files, _FILES_PER_TASK)) as tasks:
        for indices, samples, errors in tasks:
            yield from errors
            for index, sample in zip(indices, samples, strict=True):
                # A view would keep its whole task in memory while it waits for its batch.
                yield index, sample | {"image": sample["image"].clone()}


def _load_file(settings: Input, file: tuple[int, Path]) -> _Loaded:
    try:
        return file[0], build_inference_sample(read_for_inference(file[1], settings), settings)
    except UnreadableImageError as error:
        return file[0], error


def _collate_task(results: list[_Loaded]) -> _Task:
    samples = {index: x for index, x in results if not isinstance(x, UnreadableImageError)}
    errors = [(index, x) for index, x in results if isinstance(x, UnreadableImageError)]
    return list(samples), collate_images(list(samples.values())) if samples else [], errors
