"""YOLO and Darknet: for each image, a text file of boxes as fractions of its upright size."""

from pathlib import Path

import numpy as np

from selftrain_det.data.formats import yolo_files
from selftrain_det.data.formats.detection import get_suffix
from selftrain_det.data.formats.naming import TRAIN, parse_path_split, parse_split
from selftrain_det.data.formats.resolver import PathResolver
from selftrain_det.data.formats.source import LabelSource
from selftrain_det.data.formats.yolo_config import YoloConfig, read_yolo_config
from selftrain_det.data.image_files import ImageFiles, walk_files
from selftrain_det.structures.dataset import DetectionDataset
from selftrain_det.utils.errors import UserError


def list_yolo_splits(path: Path) -> list[str]:
    if not (splits := list(read_yolo_config(path).splits)):
        raise UserError(f"{path} declares no split. Add `train` with the path of the images.")
    return splits


def read_yolo(source: LabelSource) -> DetectionDataset:
    """Read one split of a data.yaml or an obj.data."""
    config = read_yolo_config(source.path)
    entries = config.resolve_split(source.split)
    directories = [entry for entry in entries if get_suffix(entry) != ".txt"]
    if source.images:
        files, label_files = _match_given_images(source, source.images, config)
    else:
        files = yolo_files.list_images(source, entries)
        label_files = yolo_files.match_label_files(files, files.root, PathResolver())
    resolver = PathResolver()
    label_directories = [yolo_files.get_label_directory(path, resolver) for path in directories]
    candidates = walk_files(
        [path for path in label_directories if path.is_dir()], yolo_files.is_label_name
    )
    yolo_files.require_matching_files(source, label_files, candidates, [files.root])
    return yolo_files.read_label_files(
        source, files, label_files, config.class_names, config.keypoint_count
    )


def _match_given_images(
    source: LabelSource, images: Path, config: YoloConfig
) -> tuple[ImageFiles, dict[int, Path]]:
    """Pair the images of --images with the labels, which stay where `config` implies."""
    resolver, entry = PathResolver(), config.resolve_split(source.split)[0]
    tails = ["/".join(entry.parts[-count:]) for count in (2, 1)]
    tails = [tail for tail in tails if parse_path_split(tail.split("/"))]
    files = yolo_files.list_images(source, resolver.find_directories(images, tails)[:1] or [images])
    if get_suffix(entry) == ".txt":
        return files, yolo_files.match_label_files(files, files.root, resolver)
    label_files = yolo_files.match_label_files(files, entry, resolver)
    other_roots = {config.resolve_split(key)[0] for key in config.splits if parse_split(key)}
    in_other_splits = {
        image
        for root in (other_roots - {entry} if files.root == images else ())
        for image in yolo_files.match_label_files(files, root, resolver).keys() - label_files.keys()
    }
    if in_other_splits:  # One directory has the images of several splits.
        is_training = parse_split(source.split) == TRAIN
        selected = set(range(len(files))) - in_other_splits if is_training else label_files
        files = files.take(np.array(sorted(selected), np.int64))
        label_files = yolo_files.match_label_files(files, entry, resolver)
    return files, label_files
