"""Finds files by names that were written on another machine or by another tool."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from selftrain_det.data.file_names import is_image_name
from selftrain_det.data.formats.naming import fold_name

# Label Studio prefixes the name of each uploaded file with a hash.
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)")


class PathResolver:
    """Looks names up in cached directory listings. An exact match always wins."""

    def __init__(self) -> None:
        self._listings: dict[str, frozenset[str]] = {}
        self._indices: dict[str, dict[tuple[str, str], list[str]]] = {}
        self._paths: dict[tuple[str | Path, str], str | None] = {}

    def list_directory(self, directory: str | Path) -> frozenset[str]:
        """The names in `directory`; empty if it cannot be listed."""
        key = str(directory)
        if key not in self._listings:
            try:
                self._listings[key] = frozenset(os.listdir(os.path.normpath(key)))
            except (OSError, ValueError):
                self._listings[key] = frozenset()
        return self._listings[key]

    def find_path(self, directory: str | Path, name: str) -> str | None:
        """`name` as it is spelled under `directory`, or None if it is absent or ambiguous."""
        if (directory, name) not in self._paths:
            self._paths[directory, name] = self._find_uncached(directory, name)
        return self._paths[directory, name]

    def find_directories(self, parent: Path, names: Sequence[str]) -> list[Path]:
        """The subdirectories of `parent` that have one of `names`, in the order of `names`."""
        matches = filter(None, (self.find_path(parent, name) for name in names))
        return [parent / match for match in dict.fromkeys(matches) if (parent / match).is_dir()]

    def find_images(self, directory: str | Path, name: str) -> list[str]:
        """The best matches for the image `name`, whose extension may be absent or different."""
        head, base_name = os.path.split(name)
        if (parent := self.find_path(directory, head)) is None:
            return []
        parent_path = os.path.join(directory, parent)
        if base_name in self.list_directory(parent_path) and is_image_name(base_name):
            return [name if parent == head else os.path.join(parent, base_name)]
        index = self._index_directory(parent_path)
        for alias in dict.fromkeys((base_name, _UPLOAD_PREFIX.sub("", base_name))):
            stem = os.path.splitext(alias)[0] if is_image_name(alias) else alias
            keys = (("image", fold_name(alias)), ("stem", stem), ("folded stem", fold_name(stem)))
            for key in keys:
                if key in index:
                    return [os.path.join(parent, match) for match in index[key]]
        return []

    def _find_uncached(self, directory: str | Path, name: str) -> str | None:
        if os.path.exists(os.path.normpath(os.path.join(directory, name))):
            return name
        head, base_name = os.path.split(name)
        if head == name or (parent := self.find_path(directory, head)) is None:
            return None
        parent_path = os.path.join(directory, parent)
        if base_name in self.list_directory(parent_path):
            return os.path.join(parent, base_name)
        matches = self._index_directory(parent_path).get(("entry", fold_name(base_name)), [])
        return os.path.join(parent, matches[0]) if len(matches) == 1 else None

    def _index_directory(self, directory: str) -> dict[tuple[str, str], list[str]]:
        if directory not in self._indices:
            index = defaultdict(list)
            for name in sorted(self.list_directory(directory)):
                if is_image_name(name):
                    stem = os.path.splitext(name)[0]
                    index["image", fold_name(name)].append(name)
                    index["stem", stem].append(name)
                    index["folded stem", fold_name(stem)].append(name)
                else:
                    index["entry", fold_name(name)].append(name)
            self._indices[directory] = dict(index)
        return self._indices[directory]
