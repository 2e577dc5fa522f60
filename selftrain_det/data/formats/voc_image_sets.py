"""Selects the XML files of a Pascal VOC dataset, by its ImageSets lists if it has any."""

import os
from collections.abc import Iterable
from pathlib import Path

from selftrain_det.data.file_names import is_image_name
from selftrain_det.data.formats.detection import get_suffix
from selftrain_det.data.formats.naming import TEST, TRAIN, VALIDATION, parse_split
from selftrain_det.data.formats.resolver import PathResolver
from selftrain_det.data.formats.source import LabelSource, MissingSplitError
from selftrain_det.data.image_files import walk_files
from selftrain_det.data.paths import normalize_path
from selftrain_det.utils.errors import UserError, format_truncated_list
from selftrain_det.utils.parsers import parse_lines

_TRAIN_AND_VALIDATION = "trainval"


def find_annotation_directory(roots: Iterable[Path]) -> Path | None:
    """The first `Annotations` directory in one of `roots` that contains an XML file."""
    for root in roots:
        for directory in PathResolver().find_directories(root, ("Annotations", "annotations")):
            if any(walk_files([directory], _is_xml_name)):
                return directory
    return None


def list_voc_splits(root: Path) -> list[str]:
    splits = _read_image_sets(root).keys() - {_TRAIN_AND_VALIDATION}
    return sorted({TRAIN, *splits}) if _read_image_sets(root) else []


def select_annotation_files(source: LabelSource) -> tuple[Path, dict[str, Path]]:
    """The directory that image ids are relative to, and each selected id's XML file."""
    path = source.path
    if path.is_file() and _is_xml_name(path.name):
        return path.parent, {path.stem: path}
    directory = find_annotation_directory([path] if path.is_dir() else path.parents[:3]) or path
    paths = source.files or map(Path, walk_files([directory], _is_xml_name))
    files = dict(sorted((str(file.relative_to(directory))[:-4], file) for file in paths))
    if path.is_file():
        ids = _match_ids(_read_ids(path), directory, files)
        if not ids:
            raise UserError(f"{path} is empty. It should name one image on each line.")
    elif source.split:
        ids = _select_split(source, directory, files)
    else:
        return directory, files
    return directory, {i: files.get(i, directory / f"{i}.xml") for i in ids}


def _select_split(source: LabelSource, directory: Path, files: dict[str, Path]) -> list[str]:
    lists = {
        split: set(_match_ids(ids, directory, files))
        for split, ids in _read_image_sets(source.path).items()
    }
    ids = lists.get(source.split, set())
    if source.split == TRAIN:
        validation, test = lists.get(VALIDATION, set()), lists.get(TEST, set())
        if not (validation and ids):
            ids = lists.get(_TRAIN_AND_VALIDATION, ids) - validation
        ids = ids or files.keys() - validation - test
        if unlisted := sorted(files.keys() - ids.union(*lists.values())):
            message = f"in no ImageSets list, so not used: {format_truncated_list(unlisted)}"
            source.report_issue("unlisted label file", message)
    if not source.images_only and (missing := sorted(ids - files.keys())):
        source.report_issue("listed id without label file", format_truncated_list(missing))
        ids = ids & files.keys()
    if not ids:
        raise MissingSplitError(
            f"The ImageSets lists of {source.path} leave no XML file for the split "
            f"`{source.split}`. Fix the lists, or give one of them or {directory} as the labels."
        )
    return sorted(ids)


def _read_image_sets(root: Path) -> dict[str, list[str]]:
    """The ids in each nonempty list that is named after a split."""
    resolver, lists = PathResolver(), dict[str, list[str]]()
    candidates = ("ImageSets/Main", "ImageSets", "ImageSets/Segmentation")
    for directory in resolver.find_directories(root, candidates):
        for name in sorted(resolver.list_directory(directory)):
            stem = os.path.splitext(name)[0].lower()
            split = stem if stem == _TRAIN_AND_VALIDATION else parse_split(stem)
            is_list = split and get_suffix(name) == ".txt" and not name.startswith(".")
            if is_list and (ids := _read_ids(directory / name)):
                lists.setdefault(split, ids)
        if lists:
            break
    return lists


def _read_ids(list_file: Path) -> list[str]:
    ids = []
    for line in filter(None, parse_lines(list_file)):
        name, *flag = line.rsplit(maxsplit=1)
        # The per-class lists follow each id with whether the class is in the image.
        name = normalize_path(name if flag in (["1"], ["0"], ["-1"]) else line)
        has_suffix = is_image_name(os.path.basename(name)) or _is_xml_name(name)
        ids.append(os.path.splitext(name)[0] if has_suffix else name)
    return ids


def _match_ids(ids: list[str], directory: Path, files: dict[str, Path]) -> list[str]:
    """The distinct ids as the XML files spell them. A list may give image paths instead."""
    resolver = PathResolver()

    def match_id(image_id: str) -> str:
        names = (f"{stem}.xml" for stem in (image_id, os.path.basename(image_id)))
        matches = filter(None, (resolver.find_path(directory, name) for name in names))
        return next((name[:-4] for name in matches), image_id)

    return list(dict.fromkeys(i if i in files else match_id(i) for i in ids))


def _is_xml_name(name: str) -> bool:
    return get_suffix(name) == ".xml"
