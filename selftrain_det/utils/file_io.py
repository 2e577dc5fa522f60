"""Atomic file writes, and file locks that are released when their process exits."""

import fcntl
import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from selftrain_det.utils.errors import UserError

PARTIAL_SUFFIX = ".partial"


@contextmanager
def write_atomically(path: Path, *, sync: bool = True) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` once it is complete (and synced to disk)."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name[:48]}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")
    try:
        yield temporary_path
        if sync:
            with temporary_path.open("rb") as file:
                os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any, indent: int | None = 1) -> None:
    write_text(path, json.dumps(value, indent=indent, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    """Read a JSON file that this package wrote."""
    return json.loads(path.read_bytes())


def remove_partial_files(directory: Path, prefix: str = "") -> None:
    """Delete the temporary files of killed writers. The caller must hold the writers' lock."""
    for partial_file in directory.glob(f".{prefix}*{PARTIAL_SUFFIX}"):
        partial_file.unlink(missing_ok=True)


def list_visible_entries(directory: Path) -> list[str]:
    """Return the sorted non-hidden names in `directory`; empty if it does not exist."""
    if not directory.exists():
        return []
    return sorted(name for name in os.listdir(directory) if not name.startswith("."))


@contextmanager
def acquire_file_lock(lock_file: Path, *, wait: bool = False) -> Iterator[None]:
    """Hold an exclusive lock. If another process holds it, block if `wait`, else raise."""
    lock_file.parent.mkdir(parents=True, exist_ok=True)
    with lock_file.open("a") as handle:
        try:
            fcntl.lockf(handle, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except (BlockingIOError, PermissionError) as error:
            raise UserError(
                f"{lock_file.parent} is in use by another job. "
                "Wait for it to finish, or choose another output directory."
            ) from error
        yield


def compute_hash(*parts: Any) -> str:
    """Return the first 16 hexadecimal digits of the SHA-256 of strings and contiguous buffers."""
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part.encode(errors="surrogateescape") if isinstance(part, str) else part)
        digest.update(b"\0")
    return digest.hexdigest()[:16]


def join_path(root: Path, name: str) -> str:
    """Join lexically, so that `..` in `name` does not follow a symbolic link in `root`."""
    return os.path.normpath(os.path.join(root, name))


def compute_file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def shorten_file_name(name: str) -> str:
    """Replace the end of a stem by a hash, if `name` exceeds the limit of 255 bytes."""
    if len(name.encode()) <= 255:
        return name
    return f"{name.encode()[:200].decode(errors='ignore')}-{compute_hash(name)}{Path(name).suffix}"
