"""Converts the numbers and shapes of label files to axis-aligned boxes."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

type Corners = tuple[float, float, float, float]
"""(left, top, right, bottom)"""

_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_GROUPED_DIGITS = re.compile(r"[1-9]\d{0,2}(?P<separator>[\s.,])\d{3}((?!(?P=separator))[.,]\d+)?")


def parse_number(value: Any, name: str = "a coordinate") -> float:
    """Parse a number that may have a decimal comma. `name` identifies it in the ValueError."""
    try:
        return float(value)
    except (TypeError, ValueError):
        text = str(value).strip()
    if _THOUSANDS.fullmatch(text):
        raise ValueError(f"{name} is {text!r}, where the comma may separate decimals or thousands")
    if match := _GROUPED_DIGITS.fullmatch(text.lstrip("+-")):
        text = text.replace(match["separator"], "")
    try:
        return float(text.replace(",", "."))
    except ValueError:
        raise ValueError(f"{name} is {value!r}, which is not a number") from None


def parse_flag(value: Any) -> bool:
    return str(value).strip().lower() in ("1", "1.0", "true", "yes")


def enclose_points(points: Iterable[Sequence[Any]]) -> Corners:
    """The bounding box of (x, y) pairs."""
    pairs = [(parse_number(x), parse_number(y)) for x, y in points]
    if not pairs:
        raise ValueError("a shape has no points")
    xs, ys = zip(*pairs, strict=True)
    return min(xs), min(ys), max(xs), max(ys)


def enclose_boxes(boxes: Iterable[Corners]) -> Corners:
    return enclose_points(point for box in boxes for point in (box[:2], box[2:]))


def convert_center_box(x: float, y: float, width: float, height: float) -> Corners:
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def enclose_rotated_box(
    box: Corners, degrees: float, pivot: tuple[float, float] | None = None
) -> Corners:
    """The bounding box of `box` rotated clockwise about `pivot`, by default its center."""
    left, top, right, bottom = box
    if not degrees or right <= left or bottom <= top:
        return box
    pivot_x, pivot_y = pivot or ((left + right) / 2, (top + bottom) / 2)
    cosine, sine = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    offsets = [(x - pivot_x, y - pivot_y) for x in (left, right) for y in (top, bottom)]
    return enclose_points(
        (pivot_x + x * cosine - y * sine, pivot_y + x * sine + y * cosine) for x, y in offsets
    )


def enclose_ellipse(
    x: float, y: float, radius_x: float, radius_y: float, degrees: float = 0
) -> Corners:
    cosine, sine = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    width = 2 * math.hypot(radius_x * cosine, radius_y * sine)
    height = 2 * math.hypot(radius_x * sine, radius_y * cosine)
    return convert_center_box(x, y, width, height)
