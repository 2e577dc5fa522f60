"""Pascal VOC: one XML file for each image. Corners are taken as written, with no shift by one."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element

from selftrain_det.data.formats.geometry import (
    Corners,
    convert_center_box,
    enclose_points,
    enclose_rotated_box,
    parse_flag,
    parse_number,
)
from selftrain_det.data.formats.sidecars import locate_sidecar_images
from selftrain_det.data.formats.source import LabelSource
from selftrain_det.data.formats.voc_image_sets import select_annotation_files
from selftrain_det.data.paths import normalize_path
from selftrain_det.structures.dataset import Box, DetectionDataset, ImageRecord
from selftrain_det.utils.errors import UserError
from selftrain_det.utils.parsers import parse_xml


def read_voc(source: LabelSource) -> DetectionDataset:
    """Read a VOC directory, an ImageSets list or one XML file."""
    directory, files = select_annotation_files(source)
    labels: dict[str, int] = {}
    records = [
        ImageRecord(image_id, "")
        if source.images_only and not file.is_file()
        else _read_record(file, image_id, labels)
        for image_id, file in files.items()
    ]
    root, names = locate_sidecar_images(source, directory, list(files), [r.name for r in records])
    classes = sorted(labels)
    sorted_labels = {labels[name]: index for index, name in enumerate(classes)}
    for record, name in zip(records, names, strict=True):
        record.name = name
        record.boxes = [box._replace(label=sorted_labels[box.label]) for box in record.boxes]
    category_ids = range(1, len(classes) + 1)
    return DetectionDataset.from_records(source.name, root, records, classes, category_ids)


def _read_record(file: Path, image_id: str, labels: dict[str, int]) -> ImageRecord:
    annotation = parse_xml(file)
    if annotation.tag != "annotation":
        raise UserError(f"{file} is not a Pascal VOC file: it has no <annotation>. Remove it.")
    declared_name = os.path.basename(normalize_path(annotation.findtext("filename") or ""))
    try:
        width, height = map(round, _parse_numbers(annotation, ("size/width", "size/height"), "0"))
        boxes = [
            _parse_object(element, labels)
            for element in annotation.findall("object")
            if not parse_flag(element.findtext("deleted"))  # LabelMe keeps deleted objects.
        ]
    except (ValueError, OverflowError) as error:
        raise UserError(f"{file} is malformed: {error}. Fix or remove it.") from None
    return ImageRecord(image_id, declared_name, width, height, boxes)


def _parse_object(element: Element, labels: dict[str, int]) -> Box:
    name = (element.findtext("name") or "").strip()
    if not name:
        raise ValueError("an <object> has no <name>")
    difficult = parse_flag(element.findtext("difficult"))
    return Box(*_parse_corners(element), labels.setdefault(name, len(labels)), difficult)


def _parse_corners(element: Element) -> Corners:
    parent = "bndbox"
    if element.find("bndbox") is None:
        if points := element.findall("polygon/pt"):  # LabelMe XML
            return enclose_points(_parse_numbers(point, ("x", "y")) for point in points)
        if (rotated := element.find("robndbox")) is not None:  # roLabelImg
            *values, radians = _parse_numbers(rotated, ("cx", "cy", "w", "h", "angle"))
            return enclose_rotated_box(convert_center_box(*values), math.degrees(radians))
        if element.find("segm/box") is not None:  # A mask in LabelMe XML
            parent = "segm/box"
    tags = [f"{parent}/{edge}" for edge in ("xmin", "ymin", "xmax", "ymax")]
    left, top, right, bottom = _parse_numbers(element, tags)
    rotation = element.findtext("attributes/attribute[name='rotation']/value")  # CVAT
    return enclose_rotated_box((left, top, right, bottom), parse_number(rotation or 0, "rotation"))


def _parse_numbers(element: Element, tags: Sequence[str], default: str = "") -> list[float]:
    return [parse_number((element.findtext(t) or "").strip() or default, f"<{t}>") for t in tags]
