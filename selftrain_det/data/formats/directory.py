"""Finds the label files in a directory, and assigns them to splits by their paths."""

import os
from collections import defaultdict
from itertools import filterfalse, islice
from pathlib import Path

from selftrain_det.data.file_names import is_image_name
from selftrain_det.data.formats import detection
from selftrain_det.data.formats.detection import detect_format, get_suffix
from selftrain_det.data.formats.naming import (
    TEST,
    TRAIN,
    VALIDATION,
    parse_file_split,
    parse_path_split,
)
from selftrain_det.data.formats.source import LabelSource, ValidationIssue
from selftrain_det.data.formats.unsupported import REMEDY_BY_FORMAT, build_unsupported_error
from selftrain_det.data.formats.voc_image_sets import find_annotation_directory, list_voc_splits
from selftrain_det.data.image_files import walk_files
from selftrain_det.utils.errors import UserError, format_truncated_list

# A directory can have a text file per image, and a few of them identify the format.
_TEXT_FILE_SAMPLE_SIZE = 20
_LABEL_SUFFIXES = (".json", ".jsonl", ".xml", ".csv", ".yaml")
_OTHER_COCO_TASKS = ("captions_", "person_keypoints_", "stuff_", "panoptic_", "image_info_")

type SourcesBySplit = dict[str, list[LabelSource]]
"""More than one source for a split makes it ambiguous."""


class DirectoryScan:
    """The images and label files under `root`."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.issues: list[ValidationIssue] = []
        self._images: list[str] = []
        self._files: dict[str | None, list[Path]] = defaultdict(list)
        self._text_files: dict[Path, list[Path]] = defaultdict(list)
        for path in sorted(walk_files([root], lambda name: True)):
            name = os.path.basename(path)
            if is_image_name(name):
                self._images.append(path)
            elif get_suffix(name) == ".txt":
                self._text_files[Path(path).parent].append(Path(path))
            elif not name.startswith(_OTHER_COCO_TASKS):
                self._files[detect_format(Path(path))].append(Path(path))
        for files in self._text_files.values():
            for file in islice(filterfalse(_is_empty, files), _TEXT_FILE_SAMPLE_SIZE):
                self._files[detect_format(file)].append(file)

    def list_test_images(self) -> list[str]:
        """The images in test directories, if other images are in a split's directory too."""
        splits = list(map(self._get_split, self._images))
        if not {TRAIN, VALIDATION}.intersection(splits):
            return []
        return [path for path, split in zip(self._images, splits, strict=True) if split == TEST]

    def find_sources(self) -> SourcesBySplit:
        """The sources of each split. Labels in no split's directory or file count as training."""
        label_format = self._select_format()
        if label_format == detection.VOC:
            return self._find_voc_sources()
        if label_format == detection.LABELME:
            # A corrupt file beside an image must be reported, not skipped.
            stems = {os.path.splitext(path)[0] for path in self._images}
            others = [file for file in self._files[None] if get_suffix(file) == ".json"]
            others = [file for file in others if str(file.with_suffix("")) in stems]
            return self._group_files(label_format, sorted(self._files[label_format] + others))
        if label_format == detection.YOLO_FILES:
            return self._group_files(label_format, self._list_yolo_files())
        files = self._files[label_format]
        sources: SourcesBySplit = defaultdict(list)
        for file in files:
            split = self._get_split(file) or (parse_file_split(file.stem) if files[1:] else "")
            is_config = label_format in (detection.YOLO, detection.DARKNET)
            sources["" if is_config else split].append(LabelSource(label_format, file))
        if unassigned := sources.pop("", None):
            sources.setdefault(TRAIN, unassigned)
        return dict(sources)

    def _select_format(self) -> str:
        formats = [name for name in self._files if name and name not in REMEDY_BY_FORMAT]
        # A data.yaml describes the label files around it, and so does an obj.data.
        family = [
            f for f in (detection.YOLO, detection.DARKNET, detection.YOLO_FILES) if f in formats
        ]
        formats = [name for name in formats if name not in family[1:]]
        if not formats:
            unsupported = [name for name in self._files if name]
            name = max(unsupported, key=lambda name: len(self._files[name]), default=None)
            if name:
                raise build_unsupported_error(self._files[name][0], name)
            others = [file for file in self._files[None] if get_suffix(file) in _LABEL_SUFFIXES]
            hint = f" Give a file to see why it does not match: {format_truncated_list(others, 3)}."
            raise UserError(f"{build_unsupported_error(self.root, None)}{hint if others else ''}")
        examples = ", ".join(f"{self._files[name][0]} ({name})" for name in formats)
        if len(formats) > 1 and detection.VOC not in formats:
            raise UserError(
                f"{self.root} has labels in several formats: {examples}. Give the file to use, "
                "or move the others out."
            )
        if len(formats) > 1:  # The other files are usually conversions of the XML files.
            message = f"using Pascal VOC among {examples}; give a file to use another"
            self.issues.append(ValidationIssue("several label formats", str(self.root), message))
            return detection.VOC
        return formats[0]

    def _find_voc_sources(self) -> SourcesBySplit:
        others = [file for file in self._files[None] if get_suffix(file) == ".xml"]
        files = sorted(self._files[detection.VOC] + others)
        if directory := find_annotation_directory([self.root]):
            # The scan names files by their real path, which differs if `directory` is a link.
            paths = walk_files([directory], lambda name: get_suffix(name) == ".xml")
            files = sorted(map(Path, paths))
        roots = [self.root] if directory else sorted({file.parent.parent for file in files})
        roots = [root for root in roots if root.is_relative_to(self.root) and list_voc_splits(root)]
        if roots or (not directory and list_voc_splits(self.root)):
            return {TRAIN: [LabelSource(detection.VOC, root) for root in roots or [self.root]]}
        return self._group_files(detection.VOC, files)

    def _list_yolo_files(self) -> list[Path]:
        """The text files of each directory in which a sample has YOLO rows, or all are empty."""
        directories = {file.parent for file in self._files[detection.YOLO_FILES]}
        image_stems = {Path(path).stem for path in self._images}
        return [
            file
            for directory, files in self._text_files.items()
            if directory in directories
            or all(file.stem in image_stems and _is_empty(file) for file in files)
            for file in files
        ]

    def _group_files(self, label_format: str, files: list[Path]) -> SourcesBySplit:
        groups = defaultdict(list)
        for file in files:
            groups[self._get_split(file) or TRAIN].append(file)
        return {
            split: [LabelSource(label_format, self.root, tuple(group))]
            for split, group in groups.items()
        }

    def _get_split(self, path: str | Path) -> str:
        return parse_path_split(str(path)[len(str(self.root)) :].split("/")[:-1])


def _is_empty(file: Path) -> bool:
    return file.is_file() and not file.stat().st_size
