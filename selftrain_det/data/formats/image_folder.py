"""The metadata.jsonl of a Hugging Face ImageFolder: boxes as [x, y, width, height] in pixels."""

import json
from typing import Any

from selftrain_det.data.formats.builder import DatasetBuilder, require_xywh_boxes
from selftrain_det.data.formats.geometry import parse_flag, parse_number
from selftrain_det.data.formats.source import ENTRY_ERRORS, LabelSource, build_malformed_entry_error
from selftrain_det.structures.dataset import DetectionDataset
from selftrain_det.utils.parsers import parse_lines

_BOX_KEYS = ("bbox", "bboxes", "boxes")
_CLASS_KEYS = ("category_name", "category", "categories", "label", "labels", "category_id")


def read_image_folder(source: LabelSource) -> DetectionDataset:
    builder = DatasetBuilder(source)
    for line_number, line in enumerate(parse_lines(source.path), start=1):
        if not line:
            continue
        try:
            row = json.loads(line)
            record = builder.add_image(row["file_name"], row.get("width"), row.get("height"))
            for bbox, class_name, is_crowd in _list_objects(row["objects"]):
                if not isinstance(bbox, list) or len(bbox) != 4:
                    raise ValueError("each bbox must be [x, y, width, height]")
                left, top, width, height = map(parse_number, bbox)
                corners = left, top, left + width, top + height
                builder.add_box(record, class_name, corners, parse_flag(is_crowd))
        except (*ENTRY_ERRORS, RecursionError) as error:
            raise build_malformed_entry_error(source.path, f"line {line_number}", error) from None
    data = builder.build()
    require_xywh_boxes(data)
    return data


def _list_objects(objects: Any) -> list[tuple[Any, Any, Any]]:
    """(bbox, class, iscrowd) from a dictionary of lists or a list of dictionaries."""
    if isinstance(objects, list) or not objects:
        return [
            (_get_value(item, _BOX_KEYS), _get_value(item, _CLASS_KEYS), item.get("iscrowd"))
            for item in objects or []
        ]
    boxes, classes = _get_value(objects, _BOX_KEYS), _get_value(objects, _CLASS_KEYS)
    if not isinstance(classes, list) or len(classes) != len(boxes):
        raise ValueError("`objects` must list one category for each bbox")
    return list(zip(boxes, classes, objects.get("iscrowd") or [0] * len(boxes), strict=True))


def _get_value(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    if (key := next((key for key in keys if key in fields), None)) is None:
        raise ValueError(f"`objects` has none of the keys {', '.join(keys)}")
    return fields[key]
