"""Resolves `DATA` to a reader and a source for each of its splits."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from selftrain_det.data import paths
from selftrain_det.data.formats import detection
from selftrain_det.data.formats.coco import read_coco
from selftrain_det.data.formats.createml import read_createml
from selftrain_det.data.formats.csv_table import list_csv_splits, read_csv
from selftrain_det.data.formats.cvat import list_cvat_splits, read_cvat
from selftrain_det.data.formats.directory import DirectoryScan, SourcesBySplit
from selftrain_det.data.formats.image_folder import read_image_folder
from selftrain_det.data.formats.label_studio import read_label_studio
from selftrain_det.data.formats.labelme import read_labelme
from selftrain_det.data.formats.naming import TEST, TRAIN, VALIDATION, parse_split
from selftrain_det.data.formats.registered import read_registered
from selftrain_det.data.formats.source import LabelSource, MissingSplitError, ValidationIssue
from selftrain_det.data.formats.unsupported import REMEDY_BY_FORMAT, build_unsupported_error
from selftrain_det.data.formats.voc import read_voc
from selftrain_det.data.formats.voc_image_sets import find_annotation_directory, list_voc_splits
from selftrain_det.data.formats.yolo import list_yolo_splits, read_yolo
from selftrain_det.data.formats.yolo_directory import read_yolo_directory
from selftrain_det.data.formats.yolo_files import CLASS_LIST_NAMES
from selftrain_det.structures.dataset import DetectionDataset
from selftrain_det.utils.errors import UserError, format_truncated_list

_REGISTERED = "Detectron2"
_READERS: dict[str, Callable[[LabelSource], DetectionDataset]] = {
    detection.COCO: read_coco,
    detection.VOC: read_voc,
    detection.YOLO: read_yolo,
    detection.DARKNET: read_yolo,
    detection.YOLO_FILES: read_yolo_directory,
    detection.CVAT: read_cvat,
    detection.LABELME: read_labelme,
    detection.LABEL_STUDIO: read_label_studio,
    detection.CREATEML: read_createml,
    detection.CSV: read_csv,
    detection.IMAGE_FOLDER: read_image_folder,
    _REGISTERED: read_registered,
}
_SPLIT_LISTERS: dict[str, Callable[[Path], list[str]]] = {
    detection.VOC: list_voc_splits,
    detection.YOLO: list_yolo_splits,
    detection.DARKNET: list_yolo_splits,
    detection.CVAT: list_cvat_splits,
    detection.CSV: list_csv_splits,
}
# The usual reader of a suffix explains best what is wrong with an unrecognized file.
_DEFAULT_FORMATS = {
    ".json": detection.COCO,
    ".yaml": detection.YOLO,
    ".data": detection.DARKNET,
    ".xml": detection.VOC,
    ".csv": detection.CSV,
    ".jsonl": detection.IMAGE_FOLDER,
    ".txt": detection.YOLO_FILES,
}


@dataclass(frozen=True)
class DatasetLayout:
    """The splits of a dataset. One that declares none has only `train`."""

    name: str
    splits: SourcesBySplit
    selected_split: str = ""
    """From `DATA:SPLIT`; it overrides the split that a caller asks for."""
    test_images: list[str] = field(default_factory=list)
    """The images in test directories, which need not have labels."""
    issues: list[ValidationIssue] = field(default_factory=list)
    with_masks: bool = False
    """Whether readers keep segmentations, which costs a box-only run time and memory."""

    def read(
        self, split: str, images: Path | None, issues: list[ValidationIssue]
    ) -> DetectionDataset:
        """Read `split`, and append to `issues`. `val` falls back to `test`, then to `train`."""
        issues += self.issues
        if not self.selected_split and split == VALIDATION and split not in self.splits:
            split = TEST if TEST in self.splits else TRAIN
            if split == TEST and TRAIN in self.splits:
                issues.append(ValidationIssue("no validation split", self.name, "using `test`"))
        source = self._get_source(self.selected_split or split, images)
        return _READERS[source.format](replace(source, issues=issues, with_masks=self.with_masks))

    def list_test_images(self, images: Path | None) -> list[str]:
        if self.test_images or TEST not in self.splits:
            return self.test_images
        source = replace(self._get_source(TEST, images), images_only=True, issues=[])
        data = _READERS[source.format](source)
        return [str(data.get_path(image)) for image in range(len(data))]

    def _get_source(self, split: str, images: Path | None) -> LabelSource:
        sources = self.splits.get(split) or self.splits.get(parse_split(split))
        if not sources:
            raise MissingSplitError(
                f"{self.name} has no split `{split}`, only {format_truncated_list(self.splits)}. "
                f"Name the one to use, as in {self.name}:{next(iter(self.splits))}."
            )
        if len(sources) > 1:
            raise UserError(
                f"{self.name} has several candidates for the split `{split}`: "
                f"{format_truncated_list(source.path for source in sources)}. Give one of them, "
                "or repeat the option to use several."
            )
        return replace(sources[0], images=images.absolute() if images else None)


def detect_layout(spec: str | Path, *, with_masks: bool = False) -> DatasetLayout:
    """Resolve a path, `PATH:SPLIT` or a name that is registered with Detectron2."""
    return replace(_resolve_spec(spec), with_masks=with_masks)


def _resolve_spec(spec: str | Path) -> DatasetLayout:
    name, selected_split = str(spec), ""
    if paths.find_path(name) is None and ":" in name:
        prefix, _, suffix = name.rpartition(":")
        if prefix and (paths.find_path(prefix) or detection.get_suffix(prefix) == ".yaml"):
            name, selected_split = prefix, suffix
    if (path := paths.find_path(name)) is None:
        if "/" in name or detection.get_suffix(name) in _DEFAULT_FORMATS:
            raise paths.build_not_found_error("the labels", name)
        return DatasetLayout(name, {TRAIN: [LabelSource(_REGISTERED, Path(name))]})
    if path.name.lower() in CLASS_LIST_NAMES or detection.get_suffix(path) == ".names":
        path = path if find_annotation_directory(path.parents[:3]) else path.parent
    if not path.is_dir():
        splits = _expand_splits({TRAIN: [LabelSource(_detect_file_format(path), path)]})
        return DatasetLayout(str(path), splits, selected_split)
    scan = DirectoryScan(path)
    splits = _expand_splits(scan.find_sources())
    source = next(iter(splits.values()))[0]
    test_images = [] if source.split else scan.list_test_images()
    return DatasetLayout(str(path), splits, selected_split, test_images, scan.issues)


def _detect_file_format(path: Path) -> str:
    suffix = detection.get_suffix(path)
    label_format = detection.detect_format(path)
    if suffix == ".txt" and find_annotation_directory(path.parents[:3]):
        return detection.VOC
    if label_format == detection.YOLO_FILES:
        raise UserError(
            f"{path} is the YOLO label file of one image. Give the data.yaml, or the directory "
            "with the images and labels."
        )
    label_format = label_format or _DEFAULT_FORMATS.get(suffix)
    if label_format is None or label_format in REMEDY_BY_FORMAT:
        raise build_unsupported_error(path, label_format)
    return label_format


def _expand_splits(splits: SourcesBySplit) -> SourcesBySplit:
    """Replace a dataset's only source by the splits that it declares."""
    source, *others = (source for sources in splits.values() for source in sources)
    if others or source.files or source.format not in _SPLIT_LISTERS:
        return splits
    expanded = {
        key: [replace(source, split=key)] for key in _SPLIT_LISTERS[source.format](source.path)
    }
    for key in list(expanded):
        if (split := parse_split(key)) and split not in expanded:
            expanded[split] = expanded[key]
    return expanded or splits
