"""Parquet files with a column of encoded images, such as those of Hugging Face datasets."""

from collections import deque
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from selftrain_det.data.containers.base import Container, Member
from selftrain_det.structures.dataset import compute_offsets

_ROWS_PER_BATCH, _CACHED_BATCH_COUNT = 16, 8
_IMAGE_COLUMNS = "image", "img", "jpg", "jpeg", "png", "webp", "image_bytes", "bytes"


class NoImageColumnError(ValueError):
    """The file is an ordinary table."""


class ParquetContainer(Container):
    """A row group is read from its start, so rows in order are the fastest."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._batches: Iterator[pa.RecordBatch] = iter(())
        self._recent: deque[tuple[int, pa.Array]] = deque(maxlen=_CACHED_BATCH_COUNT)
        self._next_row, self._group = 0, -1

    @cached_property
    def _file(self) -> pq.ParquetFile:
        return pq.ParquetFile(self.path, buffer_size=2**20, pre_buffer=False)

    @cached_property
    def _column(self) -> str:
        schema = self._file.schema
        columns = (schema.column(index) for index in range(len(schema)))
        binary = [
            x.path
            for x in columns
            if (x.physical_type, x.logical_type.type) == ("BYTE_ARRAY", "NONE")
            and not x.max_repetition_level
        ]
        named = [path for path in binary if path.partition(".")[0].lower() in _IMAGE_COLUMNS]
        if not binary:
            raise NoImageColumnError("it has no column of image bytes")
        if len(named or binary) > 1:
            raise ValueError(f"any of {named or binary} may hold the images. Name one `image`")
        return (named or binary)[0]

    @cached_property
    def _group_starts(self) -> np.ndarray:
        metadata = self._file.metadata
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        return compute_offsets([group.num_rows for group in groups])

    def list_members(self) -> Iterator[Member]:
        if self._column:
            yield from (Member(f"{row:09d}.jpg", row) for row in range(self._group_starts[-1]))

    def read(self, member: Member) -> bytes:
        row = member.position
        while not (hits := [(n, x) for n, x in self._recent if n <= row < n + len(x)]):
            self._read_batch_toward(row)
        value = hits[0][1][row - hits[0][0]].as_py()
        while isinstance(value, dict):
            (value,) = value.values()
        if value is None:
            raise ValueError("its row has no image bytes")
        return value

    def _read_batch_toward(self, row: int) -> None:
        group = int(np.searchsorted(self._group_starts, row, "right")) - 1
        if group != self._group or row < self._next_row:
            self._batches = self._file.iter_batches(
                _ROWS_PER_BATCH, [group], [self._column], use_threads=False
            )
            self._next_row = int(self._group_starts[group])
        self._group = -1  # A failed read leaves the iterator unusable.
        if (batch := next(self._batches, None)) is None:
            raise ValueError("its row group ends early")
        self._recent.append((self._next_row, batch.column(0)))
        self._next_row, self._group = self._next_row + len(batch), group
