"""Images inside tar, Parquet and video files, which are named like those in a directory.

`clip.mp4/00000030.jpg` is a frame, and `shard.tar/a/b.jpg` a member. Nothing is extracted.
"""

import io
import os
import threading
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from selftrain_det.data.containers.base import Container, Member
from selftrain_det.data.containers.parquet import NoImageColumnError, ParquetContainer
from selftrain_det.data.containers.tar import TarContainer
from selftrain_det.data.file_names import is_container_name, is_video_name
from selftrain_det.data.paths import get_cache_directory
from selftrain_det.utils.file_io import compute_hash, write_atomically

# Increment this when the members change; it invalidates the cached lists.
_CACHE_VERSION = 1
_MAX_OPEN_CONTAINERS = 4
_open_lock = threading.Lock()


@dataclass
class _OpenContainer:
    reader: Container
    members: dict[str, Member]
    lock: threading.Lock = field(default_factory=threading.Lock)


def _open_container(path: Path) -> _OpenContainer:
    status = path.stat()
    with _open_lock:
        return _load_container(path, f"{status.st_size} {status.st_mtime_ns}", os.getpid())


@lru_cache(maxsize=_MAX_OPEN_CONTAINERS)
def _load_container(path: Path, version: str, _process_id: int) -> _OpenContainer:
    """A forked process must not share its parent's file offsets."""
    reader = _create_reader(path)
    key = compute_hash(str(path), version, str(_CACHE_VERSION))
    cache_path = get_cache_directory() / "containers" / f"{key}.parquet"
    with suppress(OSError, pa.ArrowInvalid):
        rows = map(Member, *pq.ParquetFile(cache_path).read(use_threads=False).to_pydict().values())
        return _OpenContainer(reader, {member.name: member for member in rows})
    members: list[Member] = []
    try:
        for member in reader.list_members():
            members.append(member)
    except OSError as error:  # Not cached: a permission can be fixed without modifying the file.
        return _OpenContainer(reader, {"": Member("", error=error.strerror or str(error))})
    except ValueError as error:
        members.append(Member("", 0, 0, not isinstance(error, NoImageColumnError), str(error)))
    with suppress(OSError), write_atomically(cache_path, sync=False) as temporary_path:
        pq.write_table(pa.Table.from_pylist([x._asdict() for x in members]), temporary_path)
    return _OpenContainer(reader, {member.name: member for member in members})


def _create_reader(path: Path) -> Container:
    if is_video_name(path.name):
        from selftrain_det.data.containers.video import VideoContainer  # FFmpeg is slow to load.

        return VideoContainer(path)
    return ParquetContainer(path) if path.suffix.lower() == ".parquet" else TarContainer(path)


def find_container(path: Path) -> Path | None:
    """The container that `path` is, or is a member of."""
    return next(
        (x for x in (path, *path.parents) if is_container_name(x.name) and x.is_file()), None
    )


def _find_member(path: Path) -> tuple[_OpenContainer, Member]:
    if container_path := find_container(path):
        container = _open_container(container_path)
        if member := container.members.get(str(path)[len(str(container_path)) + 1 :]):
            return container, member
    raise FileNotFoundError(2, "No such file or directory")


def list_container(path: Path, all_frames: bool = False) -> Iterator[str]:
    """The paths of its images. Its own path is among them if it is damaged."""
    for name, member in _open_container(path).members.items():
        if member.is_sampled or (all_frames and name):
            yield f"{path}/{name}" if name else str(path)


def describe_damage(path: Path) -> str:
    """Why a container cannot be read to its end; empty if it can."""
    return _open_container(path).members.get("", Member("")).error


def open_image_source(path: Path) -> BinaryIO | Image.Image:
    """The content of an image file or a member, or the pixels of a frame."""
    if not is_container_name(path.name):
        with suppress(NotADirectoryError):
            return path.open("rb")
    container, member = _find_member(path)
    if member.error:
        raise ValueError(member.error)
    with container.lock:
        content = container.reader.read(member)
    return io.BytesIO(content) if isinstance(content, bytes) else content


def stat_image(path: str) -> tuple[int, int]:
    """The size in bytes and the modification time in nanoseconds."""
    with suppress(NotADirectoryError):
        status = os.stat(path)
        return status.st_size, status.st_mtime_ns
    container, member = _find_member(Path(path))
    status = container.reader.path.stat()
    return member.size or status.st_size, status.st_mtime_ns


def compute_checksum(path: Path) -> int:
    with suppress(NotADirectoryError):
        return zlib.crc32(path.read_bytes())
    container, member = _find_member(path)
    return container.reader.compute_checksum(member)
