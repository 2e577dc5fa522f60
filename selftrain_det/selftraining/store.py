"""A label store: a directory of Parquet parts, with a record of their teacher and images."""

import logging
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from selftrain_det.checkpoint.migrations import add_format_version, migrate
from selftrain_det.data.containers import compute_checksum
from selftrain_det.data.image_files import MISSING, ImageFiles
from selftrain_det.selftraining import store_parts
from selftrain_det.selftraining.store_masks import StoredMasks
from selftrain_det.structures.dataset import DetectionDataset, Detections
from selftrain_det.structures.masks import MaskColumn
from selftrain_det.utils.errors import UserError, format_truncated_list
from selftrain_det.utils.file_io import (
    acquire_file_lock,
    join_path,
    list_visible_entries,
    read_json,
    write_json,
)
from selftrain_det.utils.shard import Shard

logger = logging.getLogger(__name__)
MANIFEST_FILE = "store.json"
MIN_PRESENT_FRACTION = 0.5
"""With fewer of a store's images left, it is another set of images, not one with deletions."""
_NEW_STORE_HINT = "Label into a new directory, or delete this one."


class LabelOrigin(TypedDict):
    """What produced a store's labels."""

    teacher: str
    """A fingerprint."""
    teacher_path: str
    classes: list[str]
    category_ids: list[int | str]
    settings: dict[str, object]
    threshold: NotRequired[float]
    """The teacher's operating threshold."""


class LabelStore:
    def __init__(self, directory: str | Path) -> None:
        self.directory = Path(directory)

    @property
    def exists(self) -> bool:
        return (self.directory / MANIFEST_FILE).is_file()

    @property
    def min_score(self) -> float:
        """The store contains no box under this score."""
        return self.manifest["settings"]["min_score"]

    @property
    def has_masks(self) -> bool:
        return bool(self.manifest["settings"].get("masks"))

    @property
    def threshold(self) -> float:
        """The default for showing and exporting."""
        return self.manifest.get("threshold", 0.5)

    @cached_property
    def manifest(self) -> dict[str, Any]:
        if not self.exists:
            raise UserError(
                f"{self.directory} is not a label store: it has no {MANIFEST_FILE}. "
                "Make one with `selftrain-det label`."
            )
        return migrate("label_store", read_json(self.directory / MANIFEST_FILE), self.directory)

    @property
    def root(self) -> Path:
        """The images' directory, also if it was moved together with the store."""
        moved = Path(join_path(self.directory.absolute(), self.manifest["relative_root"]))
        root = Path(self.manifest["root"])
        return moved if moved.is_dir() and not root.is_dir() else root

    def read(self, min_score: float = 0.0, *, partial: bool = False) -> DetectionDataset:
        """Every labeled image, in name order, with its boxes from `min_score` up."""
        if not partial:
            self.require_complete()
        images, columns = store_parts.read_boxes(
            parts := self._list_parts(), min_score, self.has_masks
        )
        masks = MaskColumn(StoredMasks(parts), columns.pop("indices")) if self.has_masks else None
        missing_count = self.manifest["pool_size"] - len(self.get_skipped()) - len(images)
        if missing_count > 0 and not partial:
            raise UserError(
                f"{self.directory} lacks the labels of {missing_count} images: a part file is "
                "missing. Run the labeling job again to restore it."
            )
        return DetectionDataset(
            source=str(self.directory),
            root=self.root,
            names=images["name"].combine_chunks(),
            image_ids=np.arange(1, len(images) + 1),
            sizes=np.column_stack([images[axis].to_numpy() for axis in ("width", "height")]),
            ignored=np.zeros(len(columns["scores"]), bool),
            classes=tuple(self.manifest["classes"]),
            category_ids=tuple(self.manifest["category_ids"]),
            masks=masks,
            **columns,
        )

    def list_files(self) -> ImageFiles:
        """The labeled images that still exist. Raises if any has changed."""
        self.require_complete()
        names = store_parts.read_columns(self._list_parts(), ["name"])["name"]
        files = ImageFiles.stat(self.root, sorted(set(names.to_pylist())))
        files = files.take(np.flatnonzero(files.file_sizes != MISSING))
        if deleted_count := self._require_same_images(files)[1]:
            logger.warning(
                f"{deleted_count} images of {self.directory} are no longer in {self.root}."
            )
        return files

    def find_unchanged(self, files: ImageFiles) -> ImageFiles:
        """Those of `files` that were labeled as they are now, or were skipped."""
        _, indices, is_changed = self._compare_files(files)
        skipped = pc.is_in(files.names, pa.array(list(self.get_skipped()), pa.string()))
        return files.take(
            np.union1d(indices[(indices >= 0) & ~is_changed], np.flatnonzero(skipped))
        )

    def get_skipped(self) -> dict[str, str]:
        """Why each image that could not be read was skipped."""
        return {k: v for record in self._read_shard_records() for k, v in record["skipped"].items()}

    def require_complete(self) -> None:
        if missing := format_truncated_list(self.list_missing_shards()):
            raise UserError(
                f"The label store {self.directory} is incomplete: shard {missing} is "
                "missing or unfinished. Run `selftrain-det label` for it, with --shard I/N."
            )

    def list_missing_shards(self) -> list[str]:
        finished = self._read_shard_records()
        count = finished[0]["count"] if finished else self.manifest["shards"]
        finished_indices = {record["index"] for record in finished}
        return [f"{index}/{count}" for index in range(count) if index not in finished_indices]

    def _read_shard_records(self) -> list[dict[str, Any]]:
        """The records of the finished shards of the current images, for the most complete split."""
        records_by_count: dict[int, list[dict[str, Any]]] = {}
        for file in sorted(self.directory.glob("shard-*.json"), key=os.path.getmtime, reverse=True):
            if (record := read_json(file))["pool"] == self.manifest["pool"]:
                records_by_count.setdefault(record["count"], []).append(record)
        return min(records_by_count.values(), key=lambda x: x[0]["count"] - len(x), default=[])

    @contextmanager
    def open_shard(
        self, origin: LabelOrigin, files: ImageFiles, shard: Shard
    ) -> Iterator[tuple[list[int], dict[str, str]]]:
        """Lock a shard. Yield the indices of its new images, and a map for the reasons of skips.

        `origin` holds the teacher, its classes and its settings, which must be the store's.
        """
        entries = list_visible_entries(self.directory)
        if entries and MANIFEST_FILE not in entries:
            raise UserError(f"{self.directory} contains other files. Choose an empty directory.")
        with acquire_file_lock(self.directory / f".{shard}.lock"):
            with self._lock():
                if self.exists:
                    self._require_origin(origin)
                stored_indices, deleted_count = self._require_same_images(files)
                new_indices = np.setdiff1d(np.arange(len(files)), stored_indices).tolist()
                indices = [index for index in new_indices if files.get_name(index) in shard]
                self.manifest = add_format_version("label_store", dict(origin)) | {
                    "root": str(files.root),
                    "relative_root": os.path.relpath(files.root, self.directory),
                    "pool": files.compute_fingerprint(),
                    "pool_size": len(files) + deleted_count,
                    "shards": shard.count,
                }
                write_json(self.directory / MANIFEST_FILE, self.manifest)
            skipped: dict[str, str] = {}
            yield indices, skipped
            with self._lock():
                store_parts.merge_small_parts(self.directory)
                record = vars(shard) | {"pool": self.manifest["pool"], "skipped": skipped}
                write_json(self.directory / f"{shard}.json", record)

    def append(self, files: ImageFiles, rows: dict[int, Detections]) -> None:
        """Write one part, with the detections of the images with these indices."""
        if not rows:
            return
        files = files.take(np.array(list(rows)))
        detections = rows.values()
        columns = {
            "name": files.names,
            "width": [row.size[0] for row in detections],
            "height": [row.size[1] for row in detections],
            "file_size": files.file_sizes,
            "modified": files.modification_times,
            "crc32": [_compute_checksum(files.get_path(index)) for index in range(len(files))],
            "boxes": [row.boxes.astype(np.float32).ravel() for row in detections],
            "scores": [row.scores.astype(np.float32) for row in detections],
            "labels": [row.labels.astype(np.int32) for row in detections],
        }
        schema = store_parts.SCHEMA
        if self.has_masks:
            columns["masks"] = [row.list_mask_counts() for row in detections]
            schema = schema.append(store_parts.MASKS_FIELD)
        store_parts.write_part(self.directory, pa.table(columns, schema=schema))

    def _list_parts(self) -> list[Path]:
        return list(store_parts.list_live_parts(self.directory))

    def _lock(self) -> AbstractContextManager[None]:
        return acquire_file_lock(self.directory / ".store.lock", wait=True)

    def _require_origin(self, origin: LabelOrigin) -> None:
        stored = self.manifest
        if stored["teacher"] != origin["teacher"]:
            raise UserError(
                f"{self.directory} contains the labels of a different teacher (it was made with "
                f"{stored['teacher_path']}, as that file was then). {_NEW_STORE_HINT}"
            )
        old, new = stored["settings"], origin["settings"]
        if changes := [
            f"{key} {old.get(key)}, not {new.get(key)}"
            for key in new
            if old.get(key) != new.get(key)
        ]:
            details = f"{'; '.join(changes)}. {_NEW_STORE_HINT}"
            raise UserError(f"{self.directory} was made with other settings: {details}")

    def _compare_files(self, files: ImageFiles) -> tuple[pa.ChunkedArray, np.ndarray, np.ndarray]:
        """For each stored image: its name, its index in `files` or -1, and whether it changed."""
        columns = ["name", "file_size", "modified", "crc32"]
        stored = store_parts.read_columns(self._list_parts(), columns)
        indices = pc.index_in(stored["name"], files.names).fill_null(-1).to_numpy()
        rows, is_changed = np.flatnonzero(indices >= 0), np.zeros(len(indices), bool)
        is_changed[rows] = files.file_sizes[indices[rows]] != stored["file_size"].to_numpy()[rows]
        # A copied file has a new time and the same bytes.
        has_new_time = (
            files.modification_times[indices[rows]] != stored["modified"].to_numpy()[rows]
        )
        for row in rows[has_new_time & ~is_changed[rows]]:
            checksum = _compute_checksum(files.get_path(indices[row]))
            is_changed[row] = checksum != stored["crc32"][row].as_py()
        return stored["name"], indices, is_changed

    def _require_same_images(self, files: ImageFiles) -> tuple[np.ndarray, int]:
        """Return the indices of the stored images in `files`, and the number of deleted ones."""
        names, indices, is_changed = self._compare_files(files)
        is_deleted = indices < 0
        if is_changed.any() or (~is_deleted).sum() < MIN_PRESENT_FRACTION * len(indices):
            examples = ", ".join(names.filter(is_changed | is_deleted)[:3].to_pylist())
            raise UserError(
                f"The images in {files.root} are not those of {self.directory}: of {len(names)}, "
                f"{is_deleted.sum()} are missing and {is_changed.sum()} have changed, such as "
                f"{examples}. Give the original images, or choose another output directory."
            )
        return indices[~is_deleted], len(pc.unique(names.filter(is_deleted)))


def _compute_checksum(path: Path) -> int:
    try:
        return compute_checksum(path)
    except FileNotFoundError:  # It was deleted since it was listed.
        return 0
