"""Finds unlabeled images in directories, containers, lists of paths and datasets."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from selftrain_det.data import paths
from selftrain_det.data.containers import describe_damage, list_container
from selftrain_det.data.file_names import is_container_name, is_image_name
from selftrain_det.data.formats import read_labels
from selftrain_det.data.formats.coco import list_coco_images
from selftrain_det.data.image_files import ImageFiles, walk_files
from selftrain_det.utils.errors import UserError
from selftrain_det.utils.file_io import join_path
from selftrain_det.utils.parsers import parse_json, parse_lines


def scan_images(sources: Sequence[str | Path], *, all_frames: bool = False) -> ImageFiles:
    """Every image of `sources`, once and in name order. Videos are sampled, unless `all_frames`.

    Names are relative to the first source, so they stay the same when more sources are added.
    """
    resolved = list(map(_resolve_source, sources))

    def iterate_paths() -> Iterator[str]:
        directories = [root for root, files in resolved if files is None]
        listed = (path for _, files in resolved for path in files or ())
        for source_paths in (listed, walk_files(directories, _is_pool_name, keep_links=False)):
            for path in source_paths:
                is_container = is_container_name(path) and os.path.isfile(path)
                yield from list_container(Path(path), all_frames) if is_container else [path]

    if not (files := ImageFiles.from_paths(resolved[0][0], iterate_paths())):
        raise UserError(
            f"There are no images in {' or '.join(map(str, sources))}. Give a directory of "
            "images, a video, a tar or Parquet file, or a text file with one path on each line."
        )
    return files


def _is_pool_name(name: str) -> bool:
    return is_image_name(name) or is_container_name(name)


def _resolve_source(source: str | Path) -> tuple[Path, list[str] | None]:
    """A directory, and the paths that the source names. None means all files in it."""
    if (path := paths.find_path(source)) is None:
        if not _is_registered(str(source)):
            raise paths.build_not_found_error("the images", source)
        return _list_dataset(source)
    if path.is_dir():
        return path, None
    if is_container_name(path.name) and set(list_container(path)) <= {str(path)}:
        raise UserError(f"Cannot read {path}: {describe_damage(path) or 'it has no images'}.")
    if _is_pool_name(path.name):
        return path.parent, [str(path)]
    return _list_dataset(path) if path.suffix.lower() == ".json" else _read_path_list(path)


def _is_registered(name: str) -> bool:
    if "/" in name or "." in name:
        return False
    from detectron2.data import DatasetCatalog

    return name in DatasetCatalog


def _list_dataset(source: str | Path) -> tuple[Path, list[str]]:
    """Its images. Its boxes are not used."""
    is_file = isinstance(source, Path) and source.suffix.lower() == ".json"
    document = parse_json(Path(source)) if is_file else None
    if isinstance(document, dict) and isinstance(document.get("images"), list):
        root, names = list_coco_images(document, Path(source))
    else:
        dataset = read_labels(source)
        root, names = dataset.root, dataset.names.to_pylist()
    return root, [join_path(root, name) for name in names]


def _read_path_list(list_file: Path) -> tuple[Path, list[str]]:
    lines = map(paths.normalize_path, parse_lines(list_file))
    names = [line for line in lines if _is_pool_name(os.path.basename(line))]
    # Paths are relative to the list or, as `find` writes them, to the working directory.
    base = max(
        (list_file.parent, Path.cwd()),
        key=lambda directory: sum((directory / name).exists() for name in names[:100]),
    )
    return list_file.parent, [join_path(base, name) for name in names]
