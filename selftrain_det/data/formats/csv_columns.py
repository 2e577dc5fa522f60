"""Finds the delimiter and the header of a CSV file, and the meaning of its columns."""

import csv
import io
import re
from dataclasses import dataclass
from itertools import islice

from selftrain_det.data.file_names import is_image_name

CORNERS = ("left", "top", "right", "bottom")
QUADRILATERAL = (*CORNERS, "x3", "y3", "x4", "y4")
CENTER_AND_SIZE = ("center_x", "center_y", "box_width", "box_height")
CORNER_AND_SIZE = ("left", "top", "box_width", "box_height")
BBOX = ("bbox",)

# Lowercase, without punctuation, in order of preference.
_ALIASES = {
    "image": "filename file imagepath filepath path imagename image imagefile imgname imgpath img "
    "imageurl imageid frame",
    "class": "classname labelname categoryname class label category classes labels "
    "classid labelid categoryid",
    "left": "xmin minx x1 x0 left xtl bboxxmin bboxleft bboxx boxx x",
    "top": "ymin miny y1 y0 top ytl bboxymin bboxtop bboxy boxy y",
    "right": "xmax maxx x2 right xbr bboxxmax",
    "bottom": "ymax maxy y2 bottom ybr bboxymax",
    "center_x": "xcenter centerx xcentre centrex cx xc",
    "center_y": "ycenter centery ycentre centrey cy yc",
    "box_width": "bboxwidth boxwidth bboxw boxw w",
    "box_height": "bboxheight boxheight bboxh boxh h",
    "image_width": "imagewidth imgwidth imagew imgw",
    "image_height": "imageheight imgheight imageh imgh",
    "ignored": "iscrowd difficult isgroupof",
    "split": "split subset set",
    "rotation": "rotation angle",
    **{name: name for name in ("bbox", "x3", "y3", "x4", "y4", "width", "height", "name")},
}
_DELIMITERS = ",;\t|"
_MAX_TITLE_ROWS = 20


@dataclass(frozen=True)
class TableLayout:
    delimiter: str
    header: list[str]
    """Empty in Keras RetinaNet's format, which has none."""
    first_row: int
    columns: dict[str, int]
    """The index of each recognized column, by its role."""
    box_columns: tuple[str, ...]
    other_class_columns: tuple[int, ...] = ()


def detect_table_layout(text: str) -> TableLayout | None:
    """The layout of a table with an image column and box columns, or None."""
    for delimiter in _DELIMITERS:
        try:
            reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
            rows = list(islice(reader, _MAX_TITLE_ROWS))
        except csv.Error:
            continue
        for index, row in enumerate(rows):
            if layout := _parse_header(row, delimiter, index + 1):
                return layout
        first = next((row for row in rows if any(row)), [])
        is_retinanet = len(first) == 6 and is_image_name(first[0].strip().lstrip("./"))
        if is_retinanet and all(re.fullmatch(r"[-\d. ]*", cell) for cell in first[1:5]):
            roles = ("image", *CORNERS, "class")
            return TableLayout(delimiter, [], 0, {role: i for i, role in enumerate(roles)}, CORNERS)
    return None


def _parse_header(header: list[str], delimiter: str, first_row: int) -> TableLayout | None:
    names = [re.sub(r"\(.*\)|[^a-z0-9]", "", cell.lower()) for cell in header]
    if {"x0", "y0", "x1", "y1"} <= set(names):  # Points that are numbered from 0.
        names = [f"{n[0]}{int(n[1]) + 1}" if re.fullmatch(r"[xy]\d", n) else n for n in names]
    matches = {
        role: [i for alias in aliases.split() for i, name in enumerate(names) if name == alias]
        for role, aliases in _ALIASES.items()
    }
    columns = {role: indices[0] for role, indices in matches.items() if indices}
    if "name" in columns:
        columns.setdefault("class" if "image" in columns else "image", columns["name"])
    has_extent = {"right", "box_width", "bbox"} & columns.keys()
    for dimension in ("width", "height"):
        # A bare `width` is the image's, unless the box has no other.
        if dimension in columns:
            role = f"image_{dimension}" if has_extent else f"box_{dimension}"
            columns.setdefault(role, columns[dimension])
    for roles in (QUADRILATERAL, CORNERS, CENTER_AND_SIZE, CORNER_AND_SIZE, BBOX):
        if {"image", *roles} <= columns.keys():
            duplicates = (i for role in roles for i in matches[role] + matches["width"])
            if any(names.count(names[index]) > 1 for index in duplicates):
                return None
            other_classes = tuple(matches["class"][1:])
            return TableLayout(delimiter, header, first_row, columns, roles, other_classes)
    return None
