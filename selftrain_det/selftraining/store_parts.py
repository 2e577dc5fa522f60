"""The Parquet files of a label store: one row for each image, with all its boxes."""

import json
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from selftrain_det.structures.dataset import compute_offsets
from selftrain_det.utils.errors import UserError
from selftrain_det.utils.file_io import write_atomically

SCHEMA = pa.schema(
    {
        "name": pa.string(),
        "width": pa.int32(),
        "height": pa.int32(),
        "file_size": pa.int64(),
        "modified": pa.int64(),
        "crc32": pa.uint32(),
        # left, top, right, bottom of each box in turn, in the upright image's pixels.
        "boxes": pa.list_(pa.float32()),
        "scores": pa.list_(pa.float32()),
        "labels": pa.list_(pa.int32()),
    }
)
MASKS_FIELD = pa.field("masks", pa.list_(pa.large_string()))
"""Only in a store with masks: the `counts` of each box's RLE."""
# Training reads one row group for each image's masks.
_ROWS_PER_MASK_GROUP = 32
_MERGED_ROW_COUNT = 20_000
_REPLACES_KEY = b"replaces"


def write_part(directory: Path, table: pa.Table, replaces: Sequence[Path] = ()) -> None:
    table = table.replace_schema_metadata(
        {_REPLACES_KEY: json.dumps([part.name for part in replaces])}
    )
    options: dict[str, object] = {"use_dictionary": False, "write_page_checksum": True}
    if MASKS_FIELD.name in table.column_names:
        options |= {"row_group_size": _ROWS_PER_MASK_GROUP, "write_statistics": False}
    with write_atomically(directory / f"part-{uuid.uuid4().hex}.parquet") as temporary_path:
        pq.write_table(table, temporary_path, **options)


def list_live_parts(directory: Path) -> dict[Path, int]:
    """The parts and their row counts, without those that a killed merge had already replaced."""
    metadata = {
        part: _open_part(part).metadata for part in sorted(directory.glob("part-*.parquet"))
    }
    replaced = {
        name for meta in metadata.values() for name in json.loads(meta.metadata[_REPLACES_KEY])
    }
    return {part: meta.num_rows for part, meta in metadata.items() if part.name not in replaced}


def merge_small_parts(directory: Path) -> None:
    """A slow job writes many small parts, which would be slow to open."""
    # Listed first: a part that another shard appends meanwhile must not count as replaced.
    existing = set(directory.glob("part-*.parquet"))
    row_counts = list_live_parts(directory)
    for replaced in existing - row_counts.keys():
        replaced.unlink()
    groups: list[list[Path]] = [[]]
    for part in (part for part, rows in row_counts.items() if rows < _MERGED_ROW_COUNT):
        if sum(row_counts[member] for member in groups[-1]) >= _MERGED_ROW_COUNT:
            groups.append([])
        groups[-1].append(part)
    for group in (group for group in groups if len(group) > 1):
        write_part(directory, pa.concat_tables(_read_tables(group, None)), replaces=group)
        for part in group:
            part.unlink()


def read_columns(parts: Sequence[Path], columns: list[str]) -> pa.Table:
    tables = [table.replace_schema_metadata() for table in _read_tables(parts, columns)]
    return pa.concat_tables([SCHEMA.empty_table().select(columns), *tables])


def read_boxes(
    parts: Sequence[Path], min_score: float, with_indices: bool
) -> tuple[pa.Table, dict[str, np.ndarray]]:
    """The images in name order, and their boxes from `min_score` up as flat columns.

    The first pass counts, so that the second can put each box straight into its final position.
    The column `indices` has each box's index among all that `parts` hold.
    """
    images = read_columns(parts, ["name", "width", "height"])
    order = pc.sort_indices(images["name"]).to_numpy().astype(np.int64)
    images = images.take(order).combine_chunks()
    pa.default_memory_pool().release_unused()
    # Two jobs with different shard counts may both have labeled an image.
    is_first = np.ones(len(images), bool)
    is_first[1:] = pc.not_equal(images["name"][1:], images["name"][:-1]).to_numpy()
    counts = [_select_scores(table, min_score)[1] for table in _read_tables(parts, ["scores"])]
    counts_by_name = np.concatenate([np.zeros(0, np.int64), *counts])[order]
    offsets = compute_offsets(counts_by_name[is_first])
    starts = np.full(len(order), -1)
    starts[order[is_first]] = offsets[:-1]
    columns = {
        "boxes": np.empty((offsets[-1], 4), np.float32),
        "scores": np.empty(offsets[-1], np.float32),
        "labels": np.empty(offsets[-1], np.int32),
    }
    row_offset, box_offset = 0, 0
    indices = np.empty(offsets[-1] * with_indices, np.int64)
    for table, count in zip(_read_tables(parts, list(columns)), counts, strict=True):
        table_starts, row_offset = (
            starts[row_offset : row_offset + len(table)],
            row_offset + len(table),
        )
        is_selected = np.repeat(table_starts >= 0, count)
        source = np.flatnonzero(_select_scores(table, min_score)[0])[is_selected]
        target = (
            np.repeat(table_starts - compute_offsets(count)[:-1], count) + np.arange(count.sum())
        )[is_selected]
        for name, column in columns.items():
            # One element for each box is much faster to index than a row of four.
            box_dtype = "V16" if name == "boxes" else "V4"
            values = pc.list_flatten(table[name]).to_numpy().view(box_dtype)
            column.reshape(-1).view(box_dtype)[target] = values[source]
        if with_indices:
            indices[target] = source + box_offset
            box_offset += len(values)
    columns |= {"offsets": offsets} | ({"indices": indices} if with_indices else {})
    return images if is_first.all() else images.filter(is_first), columns


def _select_scores(table: pa.Table, min_score: float) -> tuple[np.ndarray, np.ndarray]:
    """Which boxes reach the score, and how many do in each image."""
    keep = pc.list_flatten(table["scores"]).to_numpy() >= np.float32(min_score)
    ends = compute_offsets(pc.list_value_length(table["scores"]).to_numpy())
    return keep, np.diff(compute_offsets(keep)[ends])


def _read_tables(parts: Sequence[Path], columns: list[str] | None) -> Iterator[pa.Table]:
    for part in parts:
        with explain_damage(part):
            table = _open_part(part).read(columns)
        yield table


def _open_part(part: Path) -> pq.ParquetFile:
    with explain_damage(part):
        return pq.ParquetFile(part, page_checksum_verification=True)


@contextmanager
def explain_damage(part: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowInvalid) as error:
        message = f"{part} is damaged ({error}). Delete it and run the labeling job again."
        raise UserError(message) from None
