"""Builds a dataset from formats that name the class of each box."""

import os
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from selftrain_det.data.formats.geometry import Corners, enclose_boxes, parse_number
from selftrain_det.data.formats.image_search import locate_images
from selftrain_det.data.formats.source import LabelSource
from selftrain_det.data.metadata import read_dataset_metadata
from selftrain_det.data.paths import normalize_path
from selftrain_det.structures.dataset import Box, DetectionDataset, ImageRecord
from selftrain_det.structures.masks import MaskColumn
from selftrain_det.utils.errors import UserError


class Shape(NamedTuple):
    class_name: Any
    corners: Corners
    is_rectangle: bool
    group_id: Any = None
    ignored: bool = False
    points: Sequence[Sequence[Any]] = ()
    """The (x, y) pairs of a polygon."""


class DatasetBuilder:
    """Collects images and boxes. Its methods raise ValueError for a malformed value."""

    def __init__(self, source: LabelSource, declared_classes: Sequence[str] = ()) -> None:
        self.source = source
        self.records: list[ImageRecord] = []
        self.skipped_shapes: Counter[str] = Counter()
        self._labels: dict[str, int] = {}
        for name in declared_classes:
            self._get_label(name)
        self._declared_classes = list(self._labels)

    def add_image(self, name: Any, width: Any = 0, height: Any = 0) -> ImageRecord:
        if not isinstance(name, str) or not name.strip():
            raise ValueError("the image's name is not a file name")
        size = [round(parse_number(value or 0, "the image size")) for value in (width, height)]
        if not all(0 <= value < 2**31 for value in size):
            raise ValueError("width or height is out of range")
        self.records.append(ImageRecord(name, normalize_path(name), size[0], size[1]))
        return self.records[-1]

    def add_box(
        self,
        record: ImageRecord,
        class_name: Any,
        corners: Corners,
        ignored: bool = False,
        polygons: Sequence[Sequence[Sequence[Any]]] = (),
    ) -> None:
        """`polygons` are the object's parts. It has a mask if each part has points."""
        record.boxes.append(Box(*corners, self._get_label(class_name), ignored))
        if self.source.with_masks:
            parts = [[parse_number(x) for point in part for x in point] for part in polygons]
            record.segmentations.append(parts if all(parts) else None)

    def add_shapes(self, record: ImageRecord, shapes: Sequence[Shape]) -> None:
        """Add a box per object: shapes of one class and group are parts of the same object."""
        groups: dict[object, list[Shape]] = {}
        for index, shape in enumerate(shapes):
            key = index if shape.group_id is None else (shape.class_name, shape.group_id)
            groups.setdefault(key, []).append(shape)
        for group in groups.values():
            # A rectangle spans a whole object, so grouped rectangles are distinct objects.
            objects = [shape for shape in group if shape.is_rectangle] or [
                group[0]._replace(corners=enclose_boxes(shape.corners for shape in group))
            ]
            polygons = [x.points for x in group if not x.is_rectangle and len(objects) == 1]
            for shape in objects:
                self.add_box(record, shape.class_name, shape.corners, shape.ignored, polygons)

    def build(self, location: tuple[Path, list[str]] | None = None) -> DetectionDataset:
        """Declared classes keep their order, and the others are sorted.

        Args:
            location: The image root and names, by default from `locate_images`.
        """
        root, names = location or locate_images(self.source, [r.name for r in self.records])
        stems = [os.path.splitext(name)[0] for name in names]
        image_ids = stems if len(set(stems)) == len(set(names)) else names
        for record, image_id, name in zip(self.records, image_ids, names, strict=True):
            record.image_id, record.name = image_id, name
        if self.skipped_shapes:
            counts = ", ".join(f"{count} {name}" for name, count in self.skipped_shapes.items())
            self.source.report_issue("shape without a box", f"skipped {counts}")
        classes = list(dict.fromkeys([*self._declared_classes, *sorted(self._labels)]))
        category_ids = list(range(1, len(classes) + 1))
        if all(name.isdecimal() and name == str(int(name)) for name in classes):
            category_ids = sorted(map(int, classes))
            classes = list(map(str, category_ids))
        data = DetectionDataset.from_records(
            self.source.name, root, self.records, list(self._labels), range(len(classes))
        )
        target = replace(data, classes=tuple(classes), category_ids=tuple(category_ids))
        return data.remap_classes(target)

    def _get_label(self, class_name: Any) -> int:
        if isinstance(class_name, float) and class_name.is_integer():
            class_name = int(class_name)
        if not isinstance(class_name, str | int) or not str(class_name).strip():
            raise ValueError(f"{class_name!r} is not a class name")
        name = unicodedata.normalize("NFC", str(class_name).strip())
        return self._labels.setdefault(name, len(self._labels))


def read_image_sizes(data: DetectionDataset) -> np.ndarray:
    """N x (width, height) from the files, upright; 0 for an unreadable image."""
    return read_dataset_metadata(data).sizes.astype(np.int64)


def scale_to_pixels(data: DetectionDataset) -> DetectionDataset:
    """Convert shapes from fractions of the image. The files give any undeclared size."""
    sizes = data.sizes
    if not sizes.all():
        sizes = np.where(sizes.all(axis=1, keepdims=True), sizes, read_image_sizes(data))
    box_scales = np.tile(sizes[data.image_indices], 2)
    if not box_scales.all():
        image = data.image_indices[np.argmin(box_scales[:, 0])]
        raise UserError(
            f"{data.source} has normalized boxes, which need the size of {data.get_path(image)}, "
            "but that image is missing or unreadable. Restore it, or give --images."
        )
    if data.masks is not None:
        segmentations = [
            parts and [(np.reshape(part, (-1, 2)) * scale[:2]).ravel().tolist() for part in parts]
            for parts, scale in zip(data.masks.read(), box_scales, strict=True)
        ]
        data = replace(data, masks=MaskColumn.from_segmentations(segmentations))
    return replace(data, sizes=sizes, boxes=data.boxes * box_scales)


def require_xywh_boxes(data: DetectionDataset) -> None:
    """Raise UserError if `bbox` values that were read as [x, y, width, height] are corners."""
    data = data.select_boxes(np.isfinite(data.boxes).all(axis=1))
    limits = read_image_sizes(data)[data.image_indices] + 1
    outside = (data.boxes[:, 2:] > limits).any(axis=1)
    fit_as_corners = (data.box_sizes > data.boxes[:, :2]).all() and (data.box_sizes <= limits).all()
    if fit_as_corners and 4 * outside.sum() > len(outside):
        raise UserError(
            f"The boxes of {data.source} look like corners: as [x, y, width, height], "
            f"{outside.sum()} of {len(outside)} leave their image. Convert them to that form."
        )
