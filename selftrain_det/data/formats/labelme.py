"""LabelMe JSON, also as AnyLabeling writes it: one file for each image."""

import math
from pathlib import Path
from typing import Any

from selftrain_det.data.formats.builder import DatasetBuilder, Shape
from selftrain_det.data.formats.geometry import enclose_ellipse, enclose_points, parse_flag
from selftrain_det.data.formats.sidecars import locate_sidecar_images
from selftrain_det.data.formats.source import ENTRY_ERRORS, LabelSource, build_malformed_entry_error
from selftrain_det.structures.dataset import DetectionDataset
from selftrain_det.utils.parsers import parse_json

_RECTANGLES = ("rectangle", "rotation", "oriented_rectangle")
_SHAPES_WITHOUT_AREA = ("point", "points", "line", "linestrip")
_RESERVED_LABELS = ("__ignore__", "_background_")


def read_labelme(source: LabelSource) -> DetectionDataset:
    builder = DatasetBuilder(source)
    directory = source.path if source.files else source.path.parent
    files = source.files or (source.path,)
    for file in files:
        _add_file(builder, file)
    stems = [str(file.relative_to(directory).with_suffix("")) for file in files]
    declared_names = [record.name for record in builder.records]
    return builder.build(locate_sidecar_images(source, directory, stems, declared_names))


def _add_file(builder: DatasetBuilder, file: Path) -> None:
    document = parse_json(file)
    entry: Any = "at the top level"
    try:
        size = document.get("imageWidth"), document.get("imageHeight")
        record = builder.add_image(document.get("imagePath") or file.stem, *size)
        shapes = []
        for entry in document["shapes"]:
            shape_type = (entry.get("shape_type") or "polygon").strip().lower()
            if shape_type in _SHAPES_WITHOUT_AREA:
                builder.skipped_shapes[shape_type] += 1
            elif entry["label"] in _RESERVED_LABELS:
                builder.skipped_shapes[entry["label"]] += 1
            else:
                shapes.append(_parse_shape(entry, shape_type))
        entry = "among its shapes"
        builder.add_shapes(record, shapes)
    except ENTRY_ERRORS as error:
        raise build_malformed_entry_error(file, entry, error) from None


def _parse_shape(entry: dict[str, Any], shape_type: str) -> Shape:
    corners = enclose_points(entry["points"])
    if shape_type == "circle":
        (x, y), _ = entry["points"]  # The center, and a point on the circle.
        radius = math.dist(corners[:2], corners[2:])
        corners = enclose_ellipse(float(x), float(y), radius, radius)
    elif shape_type not in (*_RECTANGLES, "polygon", "mask", "quadrilateral"):
        raise ValueError(f"the shape_type {shape_type!r} is not supported")
    ignored = parse_flag(entry.get("difficult") or (entry.get("flags") or {}).get("difficult"))
    group_id = None if entry.get("group_id") == "" else entry.get("group_id")
    points = entry["points"] if shape_type == "polygon" else ()
    return Shape(entry["label"], corners, shape_type in _RECTANGLES, group_id, ignored, points)
