"""YOLO label files without a data.yaml: a directory or a path list, and a list of classes."""

import os
from pathlib import Path

from selftrain_det.data.file_names import is_image_name
from selftrain_det.data.formats import yolo_files
from selftrain_det.data.formats.detection import YOLO_FILES, detect_format, get_suffix
from selftrain_det.data.formats.naming import IMAGE_DIRECTORIES, LABEL_DIRECTORIES, parse_path_split
from selftrain_det.data.formats.resolver import PathResolver
from selftrain_det.data.formats.source import LabelSource
from selftrain_det.data.formats.yolo_config import read_class_list, read_yolo_config
from selftrain_det.data.image_files import ImageFiles
from selftrain_det.structures.dataset import DetectionDataset
from selftrain_det.utils.errors import UserError, format_truncated_list


def read_yolo_directory(source: LabelSource) -> DetectionDataset:
    """Read the label files `source.files`, or those of the images in the list `source.path`."""
    if source.files:
        files, label_files = _match_images(source)
    else:
        files = yolo_files.list_images(source, [source.path])
        label_files = yolo_files.match_label_files(files, files.root, PathResolver())
        yolo_files.require_matching_files(source, label_files, [], [])
    class_file = _find_class_file(source, next(iter(label_files.values())).parent)
    if get_suffix(class_file) != ".yaml":
        return yolo_files.read_label_files(source, files, label_files, read_class_list(class_file))
    config = read_yolo_config(class_file)
    return yolo_files.read_label_files(
        source, files, label_files, config.class_names, config.keypoint_count
    )


def _match_images(source: LabelSource) -> tuple[ImageFiles, dict[int, Path]]:
    resolver = PathResolver()
    label_by_path: dict[str, Path | None] = {}
    image_directories = []
    for label_directory in sorted({file.parent for file in source.files}):
        directory = _find_image_directory(source, label_directory, resolver)
        image_directories.append(directory)
        images = ImageFiles.stat(
            directory, filter(is_image_name, resolver.list_directory(directory))
        )
        matches = yolo_files.match_label_files(images, label_directory, resolver)
        # In an image directory that the splits share, the rest may be test images.
        is_shared = parse_path_split(label_directory.parts[-2:]) not in (
            "",
            parse_path_split(directory.parts[-2:]),
        )
        for image in matches if is_shared else range(len(images)):
            label_by_path[str(images.get_path(image))] = matches.get(image)
    files = ImageFiles.from_paths(Path(os.path.commonpath(image_directories)), label_by_path)
    matched = {image: label_by_path[str(files.get_path(image))] for image in range(len(files))}
    label_files = {image: file for image, file in matched.items() if file}
    unused = set(source.files) - set(label_files.values())
    orphans = [str(file) for file in unused if detect_format(file) == YOLO_FILES]
    yolo_files.require_matching_files(source, label_files, orphans, image_directories)
    return files, label_files


def _find_image_directory(source: LabelSource, labels: Path, resolver: PathResolver) -> Path:
    """The first candidate with images: under --images, parallel to `labels`, or `labels`."""
    parts, candidates = labels.parts, []
    index = max((i for i, part in enumerate(parts) if part.lower() in LABEL_DIRECTORIES), default=0)
    if source.images:
        tails = ("/".join(parts[-2:]), parts[-1], parts[-2], "/".join(parts[-2:-1] + ("images",)))
        candidates = [*resolver.find_directories(source.images, tails), source.images]
    elif index:
        names = [os.path.join(name, *parts[index + 1 :]) for name in IMAGE_DIRECTORIES]
        names += IMAGE_DIRECTORIES if index >= len(source.path.parts) - 1 else ()
        parallel = resolver.find_directories(Path(*parts[:index]), names)
        candidates = [labels, *parallel, labels.parent]
    with_images = (
        path for path in candidates if any(map(is_image_name, resolver.list_directory(path)))
    )
    return next(with_images, source.images or labels)


def _find_class_file(source: LabelSource, label_directory: Path) -> Path:
    root = source.path if source.path.is_dir() else source.path.parent
    # The given directory may be one split, with the classes in the dataset's root.
    outermost = root.parents[: 2 if parse_path_split(root.parts[-2:]) else 0]
    inside = [path for path in label_directory.parents if path.is_relative_to(root)]
    for directory in dict.fromkeys([label_directory, *inside, root, *outermost]):
        matches = [
            directory / name
            for name in sorted(PathResolver().list_directory(directory))
            if name.lower() in (*yolo_files.CLASS_LIST_NAMES, "data.yaml", "dataset.yaml")
            or (get_suffix(name) in (".names", ".labels") and not name.startswith("."))
        ]
        if configs := [path for path in matches if get_suffix(path) == ".yaml"]:
            return configs[0]
        if len({tuple(read_class_list(path).values()) for path in matches}) > 1:
            raise UserError(
                f"{source.path} has class lists that disagree: {format_truncated_list(matches)}. "
                "Remove all but one."
            )
        if matches:
            return matches[0]
    raise UserError(
        f"{source.path} has YOLO label files but no class names. Add a classes.txt to {root} with "
        "one name on each line, or give the data.yaml."
    )
