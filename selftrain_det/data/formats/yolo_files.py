"""Pairs the images of a YOLO or Darknet dataset with their label files, and reads those."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from selftrain_det.data.file_names import is_image_name
from selftrain_det.data.formats.image_search import locate_images
from selftrain_det.data.formats.naming import parse_split
from selftrain_det.data.formats.resolver import PathResolver
from selftrain_det.data.formats.source import LabelSource, MissingSplitError
from selftrain_det.data.formats.yolo_rows import read_rows
from selftrain_det.data.image_files import ImageFiles, parse_path_list, walk_images
from selftrain_det.data.metadata import read_metadata
from selftrain_det.structures.dataset import DetectionDataset, ImageRecord
from selftrain_det.utils.errors import UserError, format_truncated_list
from selftrain_det.utils.file_io import join_path

CLASS_LIST_NAMES = ("classes.txt", "labels.txt", "_classes.txt", "predefined_classes.txt")


def get_label_directory(image_directory: Path, resolver: PathResolver) -> Path:
    """The directory with `labels` in place of the last `images`, or else `image_directory`."""
    parts = image_directory.parts
    for index in reversed(range(len(parts))):
        if parts[index].lower() in ("images", "jpegimages"):
            parent, tail = Path(*parts[:index]), parts[index + 1 :]
            names = [os.path.join(name, *tail) for name in ("labels", "labelTxt")]
            if matches := resolver.find_directories(parent, names):
                return matches[0]
    return image_directory


def list_images(source: LabelSource, entries: Sequence[Path]) -> ImageFiles:
    """The images of these directories and path lists, named relative to the first."""
    paths = list(walk_images([entry for entry in entries if entry.is_dir()]))
    for entry in entries:
        if entry.is_file() and is_image_name(entry.name):
            paths.append(str(entry))
        elif entry.is_file():
            bases = [entry.parent, Path.cwd(), source.path.parent, entry.parent.parent]
            root, names = locate_images(source, parse_path_list(entry), bases)
            paths += [join_path(root, name) for name in names]
    if not paths or not all(entry.exists() for entry in entries):
        missing = [entry for entry in entries if not entry.exists()] or entries
        raise MissingSplitError(
            f"Cannot find the images of {source.name}. Looked for "
            f"{format_truncated_list(missing)}. Fix the path in that file, or give --images."
        )
    return ImageFiles.from_paths(entries[0] if entries[0].is_dir() else entries[0].parent, paths)


def match_label_files(
    files: ImageFiles, label_root: Path, resolver: PathResolver
) -> dict[int, Path]:
    """The label file of each image that has one, as if the images were under `label_root`."""
    images_by_directory: dict[str, dict[str, int]] = {}
    for image, name in enumerate(files.names.to_pylist()):
        parent, base_name = os.path.split(name)
        images_by_directory.setdefault(parent, {})[base_name] = image
    label_files: dict[int, Path] = {}
    for parent, images in images_by_directory.items():
        beside = Path(join_path(label_root, parent))
        for directory in dict.fromkeys((get_label_directory(beside, resolver), beside)):
            unused = {name for name in resolver.list_directory(directory) if _is_text_name(name)}
            stems = {image: f"{os.path.splitext(name)[0]}.txt" for name, image in images.items()}
            for image, name in stems.items():
                if name in unused:
                    label_files.setdefault(image, directory / name)
            for name in sorted(unused.difference(stems.values())):
                matches = resolver.find_images(join_path(files.root, parent), name[:-4])
                if len(matches) == 1 and matches[0] in images:
                    label_files.setdefault(images[matches[0]], directory / name)
    return label_files


def read_label_files(
    source: LabelSource,
    files: ImageFiles,
    label_files: Mapping[int, Path],
    class_names: Mapping[int, str],
    keypoint_count: int = 0,
) -> DetectionDataset:
    """An image without a label file is background."""
    classes = list(dict.fromkeys(class_names.values()))
    label_by_id = {class_id: classes.index(name) for class_id, name in class_names.items()}
    names = files.names.to_pylist()
    records = [ImageRecord(os.path.splitext(name)[0], name) for name in names]
    if not source.images_only:
        for image, size in enumerate(read_metadata(files).sizes.tolist()):
            record = records[image]
            record.width, record.height = size
            if image in label_files:
                record.boxes, record.segmentations = read_rows(
                    label_files[image], size, label_by_id, keypoint_count, source.with_masks
                )
    if unlabeled := [name for image, name in enumerate(names) if image not in label_files]:
        source.report_issue(
            "images with no label file",
            f"{len(unlabeled)} of {len(names)} images count as background: "
            f"{format_truncated_list(unlabeled)}. Move any unlabeled ones out, to --unlabeled",
        )
    category_ids = [min(i for i in class_names if class_names[i] == name) for name in classes]
    return DetectionDataset.from_records(source.name, files.root, records, classes, category_ids)


def require_matching_files(
    source: LabelSource,
    label_files: Mapping[int, Path],
    candidates: Iterable[str],
    image_directories: Sequence[Path],
) -> None:
    """Raise UserError if no image has a label file, or one of `candidates` has no image."""
    if source.images_only:
        return
    if not label_files:
        raise MissingSplitError(
            f"No image of {source.name} has a label file: looked for NAME.txt beside each image, "
            "and under `labels` in place of `images` in its path. Put the labels there."
        )
    used = set(map(str, label_files.values()))
    orphans = sorted(set(candidates) - used)
    if orphans:  # A link gives one file several paths.
        used = set(map(os.path.realpath, used))
        orphans = [file for file in orphans if os.path.realpath(file) not in used]
    if orphans:
        raise UserError(
            f"{len(orphans)} label files of {source.name} have no image: "
            f"{format_truncated_list(orphans)}. Looked in "
            f"{format_truncated_list(image_directories)}. Restore the images, or remove the files."
        )


def is_label_name(name: str) -> bool:
    """Whether a file is a text file other than a class list, an image list or documentation."""
    is_list = name.lower() in CLASS_LIST_NAMES or (name[:-4].isalpha() and parse_split(name[:-4]))
    is_document = name.upper().startswith(("README", "LICENSE"))
    return _is_text_name(name) and not is_list and not is_document


def _is_text_name(name: str) -> bool:
    return name[-4:].lower() == ".txt" and not name.startswith(".")
