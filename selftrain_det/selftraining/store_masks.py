"""Reads the masks of a label store when they are needed, one row group at a time."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from selftrain_det.selftraining.store_parts import explain_damage
from selftrain_det.structures.dataset import compute_offsets


class StoredMasks:
    """A `MaskSource` over all boxes of `parts`, in their stored order."""

    def __init__(self, parts: Sequence[Path]) -> None:
        self._groups: list[tuple[Path, pq.FileMetaData, int]] = []
        box_counts = []
        for part in parts:
            metadata = (file := pq.ParquetFile(part)).metadata
            lengths = pc.list_value_length(file.read(["scores"])["scores"]).to_numpy()
            sizes = [metadata.row_group(x).num_rows for x in range(metadata.num_row_groups)]
            box_counts += np.diff(compute_offsets(lengths)[compute_offsets(sizes)]).tolist()
            self._groups += [(part, metadata, index) for index in range(len(sizes))]
        self._starts = compute_offsets(box_counts)

    def take(self, indices: np.ndarray) -> np.ndarray:
        counts, groups = (
            np.empty(len(indices), object),
            self._starts.searchsorted(indices, "right") - 1,
        )
        order = np.argsort(groups, kind="stable")
        for group, start, size in zip(*np.unique(groups[order], True, False, True), strict=True):
            rows = order[start : start + size]
            counts[rows] = (
                self._read_group(group).take(indices[rows] - self._starts[group]).tolist()
            )
        return counts

    def _read_group(self, group: int) -> pa.Array:
        part, metadata, index = self._groups[group]
        # Loader threads and processes must not share an open file.
        with (
            explain_damage(part),
            pq.ParquetFile(part, metadata=metadata, page_checksum_verification=True) as file,
        ):
            table = file.read_row_group(index, ["masks"], use_threads=False)
        return pc.list_flatten(table["masks"]).combine_chunks()
