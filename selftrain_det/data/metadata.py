"""Image sizes, orientations, signatures and decoding errors, cached on disk."""

import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from PIL import Image

from selftrain_det.data.image_files import ImageFiles
from selftrain_det.data.images import UnreadableImageError, read_image
from selftrain_det.data.paths import get_cache_directory
from selftrain_det.structures.dataset import DetectionDataset
from selftrain_det.utils.file_io import compute_hash, write_atomically
from selftrain_det.utils.parallel import count_usable_cores, map_with_prefetch
from selftrain_det.utils.progress import track_progress

SIGNATURE_SIZE = 8
_FILES_PER_CACHE_PART = 20_000
_SCHEMA = pa.schema(
    {
        "key": pa.string(),
        "width": pa.int32(),
        "height": pa.int32(),
        "orientation": pa.int8(),
        "signature": pa.binary(SIGNATURE_SIZE**2),
        "fault": pa.string(),
    }
)


@dataclass(frozen=True, eq=False)
class ImageMetadata:
    files: ImageFiles
    sizes: np.ndarray
    """N x (width, height), upright; 0 for an unreadable file."""
    orientations: np.ndarray
    signatures: np.ndarray
    """N x 64 gray levels of a thumbnail."""
    errors: dict[int, str]
    """The error message of each unreadable file, by index."""

    @property
    def readable(self) -> np.ndarray:
        """The sorted indices of the files without errors."""
        return np.flatnonzero(self.sizes[:, 0])

    def compute_fingerprint(self) -> str:
        """Return a cache key that changes when a file is moved, modified or becomes readable."""
        files = self.files
        parts = files.compute_fingerprint(), files.modification_times.tobytes(), str(self.errors)
        return compute_hash(str(files.root), *parts, np.ascontiguousarray(self.signatures))


def read_metadata(files: ImageFiles) -> ImageMetadata:
    """Return the metadata of `files`, decoding only those that are new or modified."""
    cache_directory = get_cache_directory() / compute_hash(str(files.root))
    stat_columns = (
        pa.array(x).cast(pa.string()) for x in (files.file_sizes, files.modification_times)
    )
    keys = pc.binary_join_element_wise(files.names, *stat_columns, "|")
    tables = [_SCHEMA.empty_table()]
    for part in cache_directory.glob("*.parquet"):
        with suppress(OSError, pa.ArrowInvalid):
            tables.append(pq.ParquetFile(part).read())
    is_cached = pc.is_in(keys, pa.concat_tables(tables)["key"]).to_numpy(zero_copy_only=False)
    uncached_indices = np.flatnonzero(~is_cached)

    def build_row(index: int) -> dict[str, Any]:
        return {"key": keys[index].as_py(), **_inspect_image(files.get_path(index))}

    with track_progress("Checking images", len(uncached_indices)) as advance:
        for start in range(0, len(uncached_indices), _FILES_PER_CACHE_PART):
            rows = []
            chunk = uncached_indices[start : start + _FILES_PER_CACHE_PART]
            for row in map_with_prefetch(build_row, chunk, count_usable_cores(), 256):
                rows.append(row)
                advance()
            tables.append(pa.Table.from_pylist(rows, _SCHEMA))
            _write_cache_part(tables[-1], cache_directory)
    combined = pa.concat_tables(tables)
    table = combined.take(pc.index_in(keys, combined["key"]))
    signatures = b"".join(table["signature"].to_pylist())
    return ImageMetadata(
        files,
        sizes=np.stack([table["width"].to_numpy(), table["height"].to_numpy()], axis=1),
        orientations=table["orientation"].to_numpy(),
        signatures=np.frombuffer(signatures, np.uint8).reshape(-1, SIGNATURE_SIZE**2),
        errors={i: error for i, error in enumerate(table["fault"].to_pylist()) if error},
    )


def read_dataset_metadata(data: DetectionDataset) -> ImageMetadata:
    return read_metadata(ImageFiles.from_dataset(data))


def _write_cache_part(table: pa.Table, cache_directory: Path) -> None:
    # Errors are not cached: a permission or a mount can be fixed without modifying the file.
    readable = table.filter(pc.is_null(table["fault"]))
    if len(readable):
        path = cache_directory / f"{uuid.uuid4().hex}.parquet"
        with suppress(OSError), write_atomically(path) as temporary_path:
            pq.write_table(readable, temporary_path)


def _inspect_image(path: Path) -> dict[str, Any]:
    try:
        decoded = read_image(path, long_side=8 * SIGNATURE_SIZE)
    except UnreadableImageError as error:
        placeholders = {"width": 0, "height": 0, "orientation": 1}
        return placeholders | {"signature": bytes(SIGNATURE_SIZE**2), "fault": error.reason}
    thumbnail = decoded.image.convert("L").resize((SIGNATURE_SIZE,) * 2, Image.Resampling.BILINEAR)
    return {
        "width": decoded.size[0],
        "height": decoded.size[1],
        "orientation": decoded.orientation,
        "signature": thumbnail.tobytes(),
    }
