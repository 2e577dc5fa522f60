"""CVAT's XML formats, "CVAT for images" and "CVAT for video"."""

from pathlib import Path
from xml.etree.ElementTree import Element

from selftrain_det.data.formats.builder import DatasetBuilder, Shape
from selftrain_det.data.formats.geometry import (
    enclose_ellipse,
    enclose_points,
    enclose_rotated_box,
    parse_flag,
    parse_number,
)
from selftrain_det.data.formats.naming import TRAIN, parse_split
from selftrain_det.data.formats.source import ENTRY_ERRORS, LabelSource, build_malformed_entry_error
from selftrain_det.structures.dataset import DetectionDataset
from selftrain_det.utils.errors import UserError
from selftrain_det.utils.parsers import MAX_TABLE_BYTES, parse_xml

_SHAPES_WITH_AREA = ("box", "polygon", "ellipse", "mask")
_LABEL_TYPES_WITHOUT_AREA = ("tag", "points", "polyline", "skeleton", "cuboid")
_IGNORE_ATTRIBUTES = ("difficult", "iscrowd", "is_crowd")


def list_cvat_splits(path: Path) -> list[str]:
    """The splits of a project export, from the `subset` of its images."""
    splits = {_get_split(image) for image in parse_xml(path, MAX_TABLE_BYTES).findall("image")}
    return sorted(splits) if len(splits) > 1 else []


def read_cvat(source: LabelSource) -> DetectionDataset:
    document = parse_xml(source.path, MAX_TABLE_BYTES)
    classes = [
        name
        for label in document.findall("meta/*/labels/label")
        if (name := (label.findtext("name") or "").strip())
        and label.findtext("type") not in _LABEL_TYPES_WITHOUT_AREA
    ]
    builder = DatasetBuilder(source, classes)
    for image in document.findall("image") + _convert_tracks(document, source.path):
        if source.split not in ("", _get_split(image)):
            continue
        element = image
        try:
            # A project export keeps each subset's images in a directory of that name.
            name = "/".join(filter(None, (image.get("subset"), image.attrib["name"])))
            record = builder.add_image(name, image.get("width"), image.get("height"))
            shapes = []
            for element in image:
                if element.tag not in _SHAPES_WITH_AREA:
                    builder.skipped_shapes.update([element.tag] if element.tag != "tag" else [])
                elif not parse_flag(element.get("outside")):
                    shapes.append(_parse_shape(element))
            builder.add_shapes(record, shapes)
        except ENTRY_ERRORS as error:
            entry = f"<{element.tag}> of {image.get('name')}"
            raise build_malformed_entry_error(source.path, entry, error) from None
    return builder.build()


def _get_split(image: Element) -> str:
    return parse_split(image.get("subset", "")) or TRAIN


def _convert_tracks(document: Element, path: Path) -> list[Element]:
    """An <image> for each frame that a track mentions. CVAT exports interpolated shapes too."""
    tracks = document.findall("track")
    if len({track.get("task_id") for track in tracks}) > 1:
        raise UserError(
            f"{path} has tracks of several videos, whose frame numbers are ambiguous. "
            'Export the project as "CVAT for images".'
        )
    size = {
        key: document.findtext(f"meta//original_size/{key}") or "0" for key in ("width", "height")
    }
    frames: dict[int, Element] = {}
    for track in tracks:
        for shape in track:
            if not shape.get("frame", "").strip().isdecimal():
                raise UserError(f"{path}: a <{shape.tag}> of a track has no frame number. Fix it.")
            frame = int(shape.attrib["frame"])
            shape.attrib.update(label=track.get("label", ""), group_id=track.get("group_id", ""))
            frames.setdefault(frame, Element("image", size, name=f"frame_{frame:06d}"))
            frames[frame].append(shape)
    return [frames[frame] for frame in sorted(frames)]


def _parse_shape(element: Element) -> Shape:
    def get_numbers(*names: str) -> list[float]:
        return [parse_number(element.attrib[name], name) for name in names]

    rotation = parse_number(element.get("rotation") or 0, "rotation")
    points: list[list[str]] = []
    if element.tag == "box":
        left, top, right, bottom = get_numbers("xtl", "ytl", "xbr", "ybr")
        corners = enclose_rotated_box((left, top, right, bottom), rotation)
    elif element.tag == "ellipse":
        x, y, radius_x, radius_y = get_numbers("cx", "cy", "rx", "ry")
        corners = enclose_ellipse(x, y, radius_x, radius_y, rotation)
    elif element.tag == "mask":
        left, top, width, height = get_numbers("left", "top", "width", "height")
        corners = left, top, left + width, top + height
    else:
        points = [
            point.split(",") for point in element.attrib["points"].split(";") if point.strip()
        ]
        corners = enclose_points(points)
    ignored = any(
        attribute.get("name", "").lower() in _IGNORE_ATTRIBUTES and parse_flag(attribute.text)
        for attribute in element.findall("attribute")
    )
    group_id = element.get("group_id", "").lstrip("0") or None
    return Shape(element.attrib["label"], corners, element.tag == "box", group_id, ignored, points)
