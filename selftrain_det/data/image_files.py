"""Lists of image files, and the scan of directories."""

import logging
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from selftrain_det.data import paths
from selftrain_det.data.containers import stat_image
from selftrain_det.data.file_names import is_image_name
from selftrain_det.structures.dataset import DetectionDataset, sample_indices
from selftrain_det.utils.errors import UserError
from selftrain_det.utils.file_io import compute_hash, join_path
from selftrain_det.utils.parsers import parse_lines
from selftrain_det.utils.progress import track_progress

logger = logging.getLogger(__name__)
MISSING = -1
OUTPUT_MARKER = ".selftrain_det_output"
"""Marks a directory of generated images, which scans of a parent directory skip."""


@dataclass(frozen=True, eq=False)
class ImageFiles:
    """Files named relative to a root, with the sizes and times that detect changes."""

    root: Path
    names: pa.Array
    file_sizes: np.ndarray
    """In bytes, or MISSING."""
    modification_times: np.ndarray
    """Modification times in nanoseconds."""

    @classmethod
    def stat(cls, root: Path, names: Iterable[str]) -> "ImageFiles":
        names = list(names)
        stats = np.full((2, len(names)), MISSING, np.int64)
        with track_progress("Scanning files", len(names)) as advance:
            for index, name in enumerate(names):
                stats[:, index] = stat_or_mark_missing(join_path(root, name))
                advance()
        return cls(root, pa.array(names, pa.string()), stats[0], stats[1])

    @classmethod
    def from_dataset(cls, data: DetectionDataset) -> "ImageFiles":
        return cls.stat(data.root, data.names.to_pylist())

    @classmethod
    def from_paths(cls, root: Path, image_paths: Iterable[str]) -> "ImageFiles":
        """The distinct files among these absolute paths, in the order of their names."""
        prefix = os.path.join(root, "")
        names = set()
        with track_progress("Listing images", None) as advance:
            for path in image_paths:
                is_inside = path.startswith(prefix)
                name = path[len(prefix) :] if is_inside else os.path.relpath(path, root)
                if name.encode(errors="replace").decode() == name:
                    names.add(name)
                else:
                    logger.info(f"Skipping {path!a}: its name is not valid UTF-8. Rename it.")
                advance()
        return cls.stat(root, sorted(names))

    def __len__(self) -> int:
        return len(self.names)

    def get_name(self, index: int) -> str:
        return self.names[index].as_py()

    def get_path(self, index: int) -> Path:
        return Path(join_path(self.root, self.get_name(index)))

    def take(self, indices: np.ndarray) -> "ImageFiles":
        return ImageFiles(
            self.root,
            self.names.take(indices),
            self.file_sizes[indices],
            self.modification_times[indices],
        )

    def sample(self, limit: int, seed: int) -> "ImageFiles":
        """A seeded sample of at most `limit` files; 0 takes all."""
        if not 0 < limit < len(self):
            return self
        return self.take(sample_indices(len(self), limit / len(self), seed))

    def compute_fingerprint(self) -> str:
        """A hash of the names and sizes, independent of `root` and modification times."""
        return compute_hash("\n".join(self.names.to_pylist()), self.file_sizes.tobytes())


def stat_or_mark_missing(path: str) -> tuple[int, int]:
    try:
        return stat_image(path)
    except (OSError, ValueError):
        return MISSING, MISSING


def parse_path_list(list_file: Path) -> list[str]:
    """The lines of a text file that name an image."""
    lines = map(paths.normalize_path, parse_lines(list_file))
    return [line for line in lines if is_image_name(os.path.basename(line))]


def walk_images(directories: Sequence[Path]) -> Iterator[str]:
    """The images under these directories, without links to images that are among them."""
    return walk_files(directories, is_image_name, keep_links=False)


def walk_files(
    directories: Sequence[Path], accepts_name: Callable[[str], bool], *, keep_links: bool = True
) -> Iterator[str]:
    """The matching files under these directories, except hidden ones and marked output.

    Links are followed last, so that real paths name the files.
    """
    roots = set(map(str, directories))
    # A link back up the tree must not add sibling directories.
    ancestors = {str(parent) for directory in directories for parent in directory.resolve().parents}
    visited: set[str] = set()
    queue = deque(map(str, directories))
    file_links = []
    while queue:
        directory = queue.popleft()
        if (real_path := os.path.realpath(directory)) in visited:
            continue
        if directory not in roots and os.path.lexists(os.path.join(directory, OUTPUT_MARKER)):
            continue
        visited.add(real_path)
        subdirectories = []
        try:
            entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
        except OSError as error:
            raise UserError(f"Cannot list {directory}: {error.strerror}. Fix or move it.") from None
        for entry in entries:
            if entry.name.startswith(".") or entry.name in ("__MACOSX", "lost+found"):
                continue
            if not entry.is_symlink():
                if entry.is_dir():
                    subdirectories.append(entry.path)
                elif accepts_name(entry.name) and entry.is_file():
                    yield entry.path
            elif os.path.isdir(entry.path):
                if os.path.realpath(entry.path) not in ancestors:
                    queue.append(entry.path)
            elif accepts_name(entry.name):
                file_links.append(entry.path)
        queue.extendleft(reversed(subdirectories))
    for link in file_links:
        directory, name = os.path.split(os.path.realpath(link))
        if keep_links or not (directory in visited and accepts_name(name)):
            yield link
