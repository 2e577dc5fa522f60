"""The box of a COCO annotation, with the extensions of CVAT and Detectron2."""

import math
from typing import Any

from selftrain_det.data.formats.geometry import (
    Corners,
    convert_center_box,
    enclose_points,
    enclose_rotated_box,
    parse_flag,
)
from selftrain_det.structures.dataset import Box

# The values of Detectron2's BoxMode.
_BOX_MODES = {"0": "XYXY_ABS", "1": "XYWH_ABS", "4": "XYWHA_ABS"}
_CVAT_LICENSES = [{"name": "", "id": 0, "url": ""}]


def is_cvat_export(document: dict[str, Any]) -> bool:
    return document.get("licenses") == _CVAT_LICENSES


def parse_annotation(entry: dict[str, Any], label: int, from_cvat: bool) -> Box:
    bbox = entry.get("bbox")
    if isinstance(bbox, list) and len(bbox) == 4 and "bbox_mode" not in entry:
        left, top, width, height = map(float, bbox)
        corners = left, top, left + width, top + height
    else:
        corners = _parse_bbox(entry) if bbox else _enclose_segmentation(entry.get("segmentation"))
    attributes = entry.get("attributes")
    ignored = bool(float(entry.get("iscrowd") or 0))
    if isinstance(attributes, dict):
        from_cvat = from_cvat or "occluded" in attributes
        rotation = attributes.get("rotation")
        # CVAT writes a rectangle's bbox before rotation, and a mask's after it.
        if rotation and isinstance(rotation, int | float) and not entry.get("segmentation"):
            corners = enclose_rotated_box(corners, rotation)
    if ignored and from_cvat and isinstance(entry.get("segmentation"), dict):
        # CVAT sets iscrowd on every mask, only to say that it is run-length encoded.
        flags = attributes if isinstance(attributes, dict) else {}
        ignored = parse_flag(flags.get("is_crowd") or flags.get("iscrowd"))
    score = entry.get("score")
    area = float(entry.get("area") or math.nan)
    return Box(*corners, label, ignored, area, math.nan if score is None else float(score))


def get_result_box(entry: dict[str, Any]) -> Any:
    """The [x, y, width, height] of an entry of a results list, which may have only a mask."""
    if "bbox" in entry or "segmentation" not in entry:
        return entry["bbox"]
    left, top, right, bottom = _enclose_segmentation(entry["segmentation"])
    return left, top, right - left, bottom - top


def _parse_bbox(entry: dict[str, Any]) -> Corners:
    mode = entry.get("bbox_mode")
    mode = "1" if mode is None else str(mode).removesuffix(".0").removeprefix("BoxMode.").upper()
    mode = _BOX_MODES.get(mode, mode)
    if mode not in _BOX_MODES.values():
        raise ValueError(f"bbox_mode must be one of {_BOX_MODES}, so not normalized")
    if not isinstance(entry["bbox"], list) or len(entry["bbox"]) != 4 + (mode == "XYWHA_ABS"):
        raise ValueError("bbox must be [x, y, width, height]")
    x, y, third, fourth, *angle = map(float, entry["bbox"])
    if angle:
        return enclose_rotated_box(convert_center_box(x, y, third, fourth), angle[0])
    return (x, y, third, fourth) if mode == "XYXY_ABS" else (x, y, x + third, y + fourth)


def _enclose_segmentation(segmentation: Any) -> Corners:
    if not segmentation:
        raise ValueError("it has neither a bbox [x, y, width, height] nor a segmentation")
    if isinstance(segmentation, dict):
        from pycocotools import mask

        rle: Any = segmentation
        if isinstance(rle["counts"], list):
            rle = mask.frPyObjects(rle, *rle["size"])
        if min(rle["size"]) <= 0:
            raise ValueError("its mask has no size")
        left, top, width, height = mask.toBbox(rle).tolist()
        return left, top, left + width, top + height
    polygons = segmentation if isinstance(segmentation[0], list) else [segmentation]
    values = [value for polygon in polygons for value in polygon]
    if any(len(polygon) % 2 for polygon in polygons):
        raise ValueError("it has no bbox, and a polygon has an odd number of coordinates")
    return enclose_points(zip(values[::2], values[1::2], strict=True))
