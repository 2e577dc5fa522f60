"""Finds the images that a label file names."""

import os
import re
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from pathlib import Path
from urllib.parse import parse_qs

from selftrain_det.data.file_names import is_image_name
from selftrain_det.data.formats.naming import (
    IMAGE_DIRECTORIES,
    LABEL_DIRECTORIES,
    parse_file_split,
    parse_split,
)
from selftrain_det.data.formats.resolver import PathResolver
from selftrain_det.data.formats.source import LabelSource
from selftrain_det.data.image_files import OUTPUT_MARKER
from selftrain_det.utils.errors import format_truncated_list

_SAMPLE_SIZE = 50
# The label file may lie in a home directory, and scoring a results file needs no images.
_MAX_SEARCHED_DIRECTORIES = 200
_URL_OR_ABSOLUTE = re.compile(r"/|[A-Za-z][\w+]*:/")


def locate_images(
    source: LabelSource, declared_names: Sequence[str], directories: Sequence[Path] = ()
) -> tuple[Path, list[str]]:
    """Return the image root and each image's name in it. A missing image keeps its name.

    One directory and one prefix apply to all images, so that a missing image is never replaced
    by a file of the same name in another directory.

    Args:
        directories: Candidate roots, by default the usual ones around `source.path`.
    """
    resolver = PathResolver()
    directories = directories or _list_image_directories(source, resolver)
    names = [_strip_query(name) if "?" in name else name for name in declared_names]
    roots = [directory for directory in dict.fromkeys(directories) if directory.is_dir()]
    exact = _select_root(names, roots, lambda root, name: os.path.isfile(os.path.join(root, name)))
    best = exact
    if exact[0] < 1:
        inexact = _select_root(names, roots, lambda *args: len(resolver.find_images(*args)) == 1)
        best = inexact if inexact[0] > exact[0] else exact
    hit_rate, root, names = best
    if root is None or not hit_rate:
        return _search_subdirectories(source, names) or (directories[0], list(declared_names))
    renamed = []
    for index, name in enumerate(names):
        matches = resolver.find_images(root, name)
        if len(matches) == 1 and matches[0] != name and not os.path.isfile(root / name):
            names[index] = matches[0]
            if is_image_name(name) and Path(name).suffix.lower() != Path(matches[0]).suffix.lower():
                renamed.append(f"{matches[0]} for {name}")
    if renamed:
        source.report_issue("other image extension", f"using {format_truncated_list(renamed)}")
    return root, names


def _strip_query(name: str) -> str:
    """The path in a signed URL, or in Label Studio's `/data/local-files/?d=PATH`."""
    path, _, query = name.partition("?")
    if path.endswith("/local-files/"):
        return "/" + parse_qs(query.replace("+", "%2B")).get("d", [""])[0].lstrip("/")
    return path if "://" in path else name


def _get_source_split(source: LabelSource) -> str:
    path = source.path
    return parse_split(source.split) or parse_file_split(path.stem) or parse_split(path.parent.name)


def _list_image_directories(source: LabelSource, resolver: PathResolver) -> list[Path]:
    """Candidate image directories, the most specific first."""
    here, above = source.path.parent, source.path.parent.parent
    stem, split = source.path.stem.removeprefix("instances_"), _get_source_split(source)
    if source.images:
        directories, bases = [source.images], [source.images]
    else:
        by_stem = [base / sub / stem for base in (here, above) for sub in ("", "images")]
        directories = [here, *by_stem, here / "images", here / "data", above / "images", above]
        bases = [here, above] if here.name.lower() in LABEL_DIRECTORIES or split else [here]
        bases += [above.parent] if above.name.lower() in LABEL_DIRECTORIES else []
    for base in bases:
        image_directories = resolver.find_directories(base, IMAGE_DIRECTORIES)
        for parent in (base, *image_directories) if split else ():
            entries = (name for name in resolver.list_directory(parent) if "." not in name)
            if len(matches := [name for name in entries if parse_split(name) == split]) == 1:
                directory = parent / matches[0]
                directories += [directory, *resolver.find_directories(directory, IMAGE_DIRECTORIES)]
        directories += image_directories
    return directories


def _select_root(
    names: list[str], roots: Sequence[Path], exists: Callable[[Path, str], bool]
) -> tuple[float, Path | None, list[str]]:
    """The hit rate on a sample, the root and the names, shortened if that finds more images."""
    sample = names[:: max(1, len(names) // _SAMPLE_SIZE)]
    depth = max((name.count("/") for name in sample), default=0)
    best: tuple[float, Path | None, list[str]] = (0, None, names)
    tried = set()
    # Labeling tools write the paths of their own machine: drop a prefix, or keep a suffix.
    for start in (*range(depth + 1), *range(-depth, 0)):
        shortened = tuple(_drop_directories(name, start) for name in sample)
        for root in roots if sample and shortened not in tried else ():
            hit_rate = sum(exists(root, name) for name in shortened) / len(sample)
            if hit_rate > best[0]:
                all_names = [_drop_directories(name, start) for name in names] if start else names
                if not start or len(set(all_names)) == len(set(names)):
                    best = hit_rate, root, all_names
            if best[0] == 1:
                return best
        tried.add(shortened)
    return best


def _drop_directories(name: str, start: int) -> str:
    parts = name.split("/")
    return "/".join(parts[start:] or parts[-1:])


def _search_subdirectories(source: LabelSource, names: list[str]) -> tuple[Path, list[str]] | None:
    """Look for each base name anywhere in the dataset. Most must occur exactly once."""
    if any("/" in name and not _URL_OR_ABSOLUTE.match(name) for name in names):
        return None
    here, split = source.path.parent, _get_source_split(source)
    root = source.images or (here.parent if here.name.lower() in LABEL_DIRECTORIES else here)
    base_names = [name.rpartition("/")[2] for name in names]
    expected, matches = set(base_names), defaultdict(list)
    queue = deque([str(root)])
    for _ in range(_MAX_SEARCHED_DIRECTORIES):
        if not queue:
            break
        directory, subdirectories, files = next(os.walk(queue.popleft()), ("", [], []))
        if OUTPUT_MARKER not in files:
            for name in expected.intersection(files):
                matches[name].append(os.path.relpath(os.path.join(directory, name), root))
            queue.extend(
                os.path.join(directory, name)
                for name in sorted(subdirectories)
                if not name.startswith(".") and (not split or parse_split(name) in ("", split))
            )
    unique = {name: paths[0] for name, paths in matches.items() if len(paths) == 1}
    if 2 * len(unique) <= len(expected) or len(expected) < len(set(names)):
        return None
    parents = sorted({str((root / path).parent) for path in unique.values()})
    message = f"using the images in {format_truncated_list(parents)}; --images overrides this"
    source.report_issue("image directory inferred", message)
    return root, [unique.get(name, name) for name in base_names]
