"""The files that describe a YOLO dataset: data.yaml, Darknet's obj.data, and class lists."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from selftrain_det.data.formats.detection import get_suffix
from selftrain_det.data.formats.naming import parse_path_split
from selftrain_det.data.formats.resolver import PathResolver
from selftrain_det.data.formats.yolo_files import get_label_directory
from selftrain_det.data.paths import get_datasets_root, normalize_path
from selftrain_det.utils.errors import UserError
from selftrain_det.utils.file_io import join_path
from selftrain_det.utils.parsers import MAX_SMALL_FILE_BYTES, parse_lines, parse_yaml

_NON_SPLIT_KEYS = {"path", "names", "nc", "classes", "kpt_shape", "flip_idx", "download", "backup"}
_NULL_VALUES = ("", "~", "null", "none")
_MAX_CLASS_COUNT = 100_000


@dataclass(frozen=True)
class YoloConfig:
    path: Path
    base: str
    """The `path` key, or ""."""
    splits: dict[str, list[str]]
    """The directories or path lists of each split, as written."""
    class_names: dict[int, str]
    keypoint_count: int

    def resolve_split(self, split: str) -> list[Path]:
        return [_resolve_entry(self.path, self.base, entry) for entry in self.splits[split]]


def read_yolo_config(path: Path) -> YoloConfig:
    """Read a data.yaml or an obj.data."""
    if get_suffix(path) == ".data":
        lines = (line.partition("=") for line in parse_lines(path, MAX_SMALL_FILE_BYTES))
        document = {key: value for key, _, value in lines if not key.startswith(("#", ";"))}
    else:
        document = parse_yaml(path, as_text=True)
    fields = {
        key.strip(): value.strip() if isinstance(value, str) else value
        for key, value in (document.items() if isinstance(document, dict) else ())
        if value and str(value).strip().lower() not in _NULL_VALUES
    }
    base = normalize_path(str(fields.get("path", "")))
    splits = {
        key: entries
        for key, value in fields.items()
        if key not in _NON_SPLIT_KEYS
        and (entries := value if isinstance(value, list) else [value])
        and all(isinstance(entry, str) for entry in entries)
    }
    shape = fields.get("kpt_shape", ["0"])
    if not isinstance(shape, list) or not str(shape[0]).isdecimal():
        raise UserError(f"{path} has the kpt_shape {shape}. Write it as [keypoints, dimensions].")
    return YoloConfig(path, base, splits, _parse_class_names(fields, path, base), int(shape[0]))


def read_class_list(path: Path) -> dict[int, str]:
    """Read a file with one class name on each line."""
    names = parse_lines(path, MAX_SMALL_FILE_BYTES)
    while names and not names[-1]:
        names.pop()
    if not names or "" in names:
        raise UserError(
            f"{path} has no class name on line {(names + ['']).index('') + 1}. Line numbers are "
            "class ids, so remove the blank line or give it a name."
        )
    return dict(enumerate(names))


def _parse_class_names(fields: dict[str, Any], path: Path, base: str) -> dict[int, str]:
    names, count = fields.get("names"), str(fields.get("nc") or fields.get("classes"))
    if isinstance(names, str) and get_suffix(names) in (".names", ".txt", ".labels", ".list"):
        return read_class_list(_resolve_entry(path, base, names))
    if names is None and count.isdecimal() and int(count) <= _MAX_CLASS_COUNT:
        names = [f"class_{class_id}" for class_id in range(int(count))]  # As Ultralytics does.
    if isinstance(names, list):
        names = {str(class_id): name for class_id, name in enumerate(names)}
    if not isinstance(names, dict) or not all(
        class_id.isdecimal() and isinstance(name, str) for class_id, name in names.items()
    ):
        raise UserError(
            f"{path} does not describe a YOLO dataset: it needs `names` (a list of the classes, "
            "a map from their ids, or a .names file) or their count `nc`."
        )
    if empty := [class_id for class_id, name in names.items() if not name.strip()]:
        raise UserError(f"{path} has an empty name for class {empty[0]} in `names`. Add one.")
    return dict(sorted((int(class_id), name.strip()) for class_id, name in names.items()))


def _resolve_entry(config_path: Path, base: str, entry: str) -> Path:
    """The first candidate that exists, or else the path as written."""
    here, entry, resolver = config_path.parent, normalize_path(entry), PathResolver()
    base = os.path.expanduser(base)
    bases = [here / base, Path.cwd() / base, get_datasets_root() / base] if base else []
    bases = [here, Path.cwd()] if base in ("", ".", "./") else [*bases, here]
    # Ultralytics' order: as written, then without the `../` that Roboflow adds.
    candidates = [(root, name) for root in bases for name in (entry, entry.removeprefix("../"))]
    # A path of another machine keeps its tail, which must still name the same split.
    parts = os.path.join(base, entry).split("/")
    candidates += [
        (here, "/".join(parts[start:]))
        for start in range(1, len(parts))
        if parts[start]
        and parse_path_split(parts[: start - 1 : -1]) == parse_path_split(parts[::-1])
    ]
    for root, name in candidates:
        path = Path(join_path(root, resolver.find_path(root, name) or name))
        if path.exists() or get_label_directory(path, resolver).exists():
            return path
    return Path(join_path(bases[0], entry))
